"""`hopseal serve`: signals, health checks, logs and metrics."""

import asyncio
import json
import os
import signal
import time

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hopseal_broker import store
from hopseal_broker.broker import Broker
from hopseal_broker.store.engine import change_events
from tests.broker.admin.test_audit import list_events
from tests.broker.store.test_store import run_sql
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.polling import wait_until
from tests.support.processes import find_free_port, run_replica
from tests.support.signing import decode_claims

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
CLOSE_CONNECTION = [("Connection", "close")]  # So that requests spread over the workers.


def read_log_lines(log_file):
    return [json.loads(line) for line in log_file.read_text().splitlines()]


async def send_sighup_and_wait(process, log_file, message, workers):
    async def is_logged():
        return sum(message in line["message"] for line in read_log_lines(log_file)) == workers

    process.send_signal(signal.SIGHUP)
    await wait_until(is_logged)


@pytest.mark.parametrize("workers", [1, 2])
async def test_serve_logs_exports_metrics_reloads_and_shuts_down(oauth, broker, alice, tmp_path, workers):
    """These checks share one test, because starting a process takes seconds."""
    log_file = tmp_path / "log"
    metrics_port = find_free_port()
    config_text = broker.config_file.read_text()

    async def is_serving(count=workers):
        return sum("Serving" in line["message"] for line in read_log_lines(log_file)) == count

    async with run_replica(
        broker.config_file, "--workers", str(workers), "--metrics-port", str(metrics_port), log=log_file
    ) as process:
        await wait_until(is_serving)
        request_options = {"at": process.at, "headers": CLOSE_CONNECTION}
        hops = [
            assert_success(response)["access_token"]
            for response in await asyncio.gather(*(oauth.start(**request_options) for _ in range(12)))
        ]
        trace_headers = [("traceparent", f"00-{TRACE_ID}-00f067aa0ba902b7-01")]
        await oauth.exchange("travel", hops[0], "forged\nline", at=process.at, headers=trace_headers)
        (line,) = [line for line in read_log_lines(log_file) if line.get("trace_id") == TRACE_ID]
        assert (line["error"], line["agent"], line["chain_id"]) == (
            "invalid_target",
            "travel",
            decode_claims(hops[0])["txn"],
        )

        await alice.deny((await oauth.create_approval())["url"])
        approval = await oauth.create_approval()
        families = text_string_to_metric_families((await oauth.get(f"http://127.0.0.1:{metrics_port}/metrics")).text)
        values = {
            (sample.name, *sorted(sample.labels.values())): sample.value
            for family in families
            for sample in family.samples
        }
        assert values["hopseal_hops_total",] == 12
        assert values["hopseal_refusals_total", "", "invalid_target"] == 1
        assert values["hopseal_request_seconds_count", "/token"] == 13
        assert (values["hopseal_approvals", "denied"], values["hopseal_approvals", "pending"]) == (1, 1)
        assert (await oauth.get(f"{process.at}/metrics")).status_code == 404

        if workers > 1:  # A replacement worker uses the active config, and does not read the file.
            broker.config_file.write_text("not a config")
            os.kill(read_log_lines(log_file)[0]["pid"], signal.SIGKILL)
            # If a health check was in flight, the supervisor notices only when that times out, after 30 s.
            await wait_until(lambda: is_serving(workers + 1), timeout=90)
        poll_task = asyncio.create_task(oauth.poll(approval, wait=30, at=process.at))
        broker.config_file.write_text(f"hop_seconds = 45\n{config_text}")
        await send_sighup_and_wait(process, log_file, "Reloaded", workers)
        broker.config_file.write_text(f"hop_secnds = 60\n{config_text}")
        await send_sighup_and_wait(process, log_file, "Did you mean hop_seconds", 1)
        broker.config_file.write_text(f'secret_file = "other"\n{config_text}')
        await send_sighup_and_wait(process, log_file, "secret_file requires a restart", 1)
        assert {assert_success(await oauth.start(**request_options))["expires_in"] for _ in range(6)} == {45}
        assert [event["event"] for event in list_events(broker)].count("config") == 2

        assert not poll_task.done()
        process.terminate()
        async with asyncio.timeout(12):  # Less than uvicorn's graceful shutdown timeout.
            assert_oauth_error(await poll_task, "authorization_pending", "not answered")
            assert await process.wait() == 0
    assert not any(hop in log_file.read_text() for hop in hops)


async def test_health_checks_reflect_outage_shutdown_and_task_failure(broker, monkeypatch):
    async def get_statuses():
        return [(await http.get(f"/health/{name}")).status_code for name in ("live", "ready")]

    monkeypatch.setattr(store, "PROBE_SECONDS", 0)
    async with httpx.AsyncClient(base_url=broker.issuer) as http:
        assert await get_statuses() == [200, 200]
        run_sql(broker, "ALTER TABLE events RENAME TO renamed")
        assert await get_statuses() == [200, 503]
        run_sql(broker, "ALTER TABLE renamed RENAME TO events")
        assert await get_statuses() == [200, 200]
        broker.broker.store.watchers.drain()
        assert await get_statuses() == [200, 503]
        broker.broker.background_tasks.start_task(asyncio.sleep(600), name="test").cancel()
        assert await get_statuses() == [503, 503]


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
@pytest.mark.parametrize("disabled_mechanism", ["poll", "notification"])
async def test_either_a_notification_or_a_poll_wakes_another_replica(
    oauth, alice, broker, monkeypatch, disabled_mechanism
):
    if disabled_mechanism == "poll":
        monkeypatch.setattr(store, "NOTIFIED_POLL_SECONDS", 600)
    else:
        monkeypatch.setattr(change_events, "listen_for_notifications", lambda *_: asyncio.sleep(600))
    replica = Broker(broker.config)
    async with replica.run_background_tasks():
        for topic in ("first", "second"):  # The first may come with the poll that follows a new connection.
            with replica.store.watchers.watch(topic) as watch:
                await broker.broker.store.write(change_events.publish_events, [topic], now=time.time())
                await asyncio.wait_for(watch.wait(600), 20)


@pytest.mark.both_databases
async def test_replicas_that_start_together_on_an_empty_database_share_one_key(broker, database, request, monkeypatch):
    async def fetch_replica_keys():
        async with run_replica(broker.config_file) as process, httpx.AsyncClient() as http:
            return (await http.get(f"{process.at}/jwks")).json()["keys"]

    empty_database_url = (
        f"{database}2" if database.startswith("sqlite") else request.getfixturevalue("postgres").create_database()
    )
    monkeypatch.setenv("HOPSEAL_DATABASE", empty_database_url)
    (first,), (second,), (third,) = await asyncio.gather(
        fetch_replica_keys(), fetch_replica_keys(), fetch_replica_keys()
    )
    assert first == second == third != broker.broker.keys.get_jwks()["keys"][0]
