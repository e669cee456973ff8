"""Paused tasks that wait on the approval feed, with no connection of their own."""

import asyncio
from collections import Counter

import httpx
import pytest
import tomlkit

import hopseal
from hopseal.client import decision_polling
from hopseal.client.approval_feed import WakeReason
from hopseal_trip.payments import HOTEL, PRICE
from tests.sdk.client.approval_support import intercept_broker_requests
from tests.support.a2a_harness import build_card, complete_task, full_mesh_config, wait_for_notices
from tests.support.polling import wait_until
from tests.support.signing import decode_claims

DAY = 86400
AGENT_IDS = ("app", "travel", "booking", "payments")
pytestmark = [full_mesh_config, pytest.mark.broker(chain_seconds=2 * DAY, approval_seconds=DAY)]


@pytest.fixture(autouse=True)
def wait_on_the_feed(monkeypatch):
    monkeypatch.setattr("hopseal.client.agent.MAX_FOLLOWED_PAUSED_TASKS", 0)
    monkeypatch.setattr("hopseal.client.broker_client.MAX_DECISION_LONG_POLLS", 0)
    monkeypatch.setattr("hopseal.client.approval_feed.TICK_SECONDS", 0.02)
    monkeypatch.setattr("hopseal.client.polling_loops.MAX_OUTAGE_BACKOFF_SECONDS", 0.05)


async def wait_for_watches(broker, agent_ids=AGENT_IDS, watch_count=1):
    """Wait until each agent has `watch_count` watches, and its feed has a cursor."""
    feeds = [broker.agent(agent_id)._broker.approval_feeds.get() for agent_id in agent_ids]

    async def are_watching():
        return all(len(feed._watches) == watch_count and feed._is_following for feed in feeds)

    await wait_until(are_watching)


async def start_paused_task(a2a_harness, agent_ids=AGENT_IDS):
    delegation = await a2a_harness.send(agent_ids[1])
    result = asyncio.create_task(asyncio.wait_for(delegation.result(), 30))
    await wait_for_watches(a2a_harness.broker, agent_ids)
    return delegation, result


def get_approval_id(approval):
    return decode_claims(approval["notice"])["approval_id"]


def start_watch(broker, approval_id, **options):
    feed = broker.agent("app")._broker.approval_feeds.get()
    wait = feed.wait_for_change([approval_id], **{"expires_at": 2**40, "check_interval": DAY, **options})
    return asyncio.create_task(asyncio.wait_for(wait, 20))


async def test_many_paused_tasks_share_one_connection_and_survive_a_broker_restart(
    a2a_harness, broker, alice, monkeypatch
):
    task_count = 4
    executors = await a2a_harness.serve_chain()
    delegations = [await a2a_harness.send("travel") for _ in range(task_count)]
    results = asyncio.gather(*(delegation.result() for delegation in delegations))
    await wait_for_watches(broker, watch_count=task_count)
    assert not any(executor.slot._request_tasks for executor in executors)
    assert max(broker.broker.limits._long_poll_counts.values()) <= 2  # The revocation feed and the approval feed.

    paths, check_counts = set(), Counter()

    async def record_request(path, form, send):
        paths.add(path)
        response = await send()
        check_counts[form["client_id"]] += len(form.get("approval_ids", "").split()) == task_count
        return response

    async def are_all_checked():
        return all(check_counts[agent_id] for agent_id in AGENT_IDS)

    intercept_broker_requests(monkeypatch, record_request)
    async with broker.stopped():
        await asyncio.sleep(0.2)
    await wait_until(are_all_checked)
    assert paths <= {"/approval-feed", "/revocations"}

    for delegation in delegations:
        await alice.approve(delegation.notices[0].url)
    assert {result.text for result in await asyncio.wait_for(results, 30)} == {"Paid"}
    assert len(a2a_harness.charges) == task_count
    for agent_id in AGENT_IDS:
        assert all(task.done() for task in broker.agent(agent_id)._broker.approval_feeds.get()._tasks)


@pytest.mark.parametrize("reason", ["denied", "expired", "cancelled"])
async def test_closed_approval_ends_the_waiting_tasks(a2a_harness, alice, advance_clock, reason):
    await a2a_harness.serve_chain()
    delegation, result = await start_paused_task(a2a_harness)
    (notice,) = delegation.notices
    if reason == "denied":
        await alice.deny(notice.url)
    elif reason == "expired":
        advance_clock(DAY + 1)
    else:
        await alice.stop(notice.chain_id)
    with pytest.raises(hopseal.NotApproved) as error:
        await result
    assert (error.value.reason, a2a_harness.charges) == (reason, [])


@pytest.mark.parametrize("is_streaming", [True, False], ids=["streaming", "polling"])
async def test_second_approval_reaches_a_waiting_caller(a2a_harness, alice, is_streaming):
    second_requested = asyncio.Event()

    async def pay_twice(context, task):
        first = asyncio.create_task(hopseal.caller().approve(PRICE))
        await second_requested.wait()
        await asyncio.gather(first, hopseal.caller().approve(hopseal.Payment("1.00", "EUR", payee=HOTEL)))
        await task.complete()

    async def has_two_notices():
        return len(delegation.notices) == 2

    await a2a_harness.serve_agent("payments", pay_twice, agent_card=build_card(streaming=is_streaming))
    delegation, result = await start_paused_task(a2a_harness, ("app", "payments"))
    second_requested.set()
    await wait_until(has_two_notices)
    for notice in delegation.notices:
        await alice.approve(notice.url)
    assert len((await result).receipts) == 2


async def test_stream_of_a_paused_task_is_closed_and_its_slots_are_released(a2a_harness, broker, alice, monkeypatch):
    monkeypatch.setattr("hopseal.client.agent.MAX_FOLLOWED_PAUSED_TASKS", 1)
    monkeypatch.setattr("hopseal.client.agent.MAX_CALLEE_STREAMS", 1)
    monkeypatch.setattr("hopseal.a2a.client.pause_tracker.INITIAL_FOLLOW_SECONDS", 0.2)
    executor = await a2a_harness.serve_agent("payments", a2a_harness.pay)
    delegation, result = await start_paused_task(a2a_harness, ("app", "payments"))

    async def has_no_requests():
        return not executor.slot._request_tasks

    await wait_until(has_no_requests)
    for slots in (broker.agent("app")._paused_task_slots, broker.agent("app")._callee_stream_slots):
        assert slots.acquire(blocking=False)  # With no stream slot left, the result is polled.
    await alice.approve(delegation.notices[0].url)
    assert (await result).text == "Paid"


async def test_periodic_poll_detects_a_removed_path(a2a_harness, broker, advance_clock):
    await a2a_harness.serve_agent("payments", a2a_harness.pay)
    delegation = await a2a_harness.send("payments")
    await wait_for_notices(delegation)
    await wait_for_watches(broker, ["payments"])
    async with broker.stopped():
        config = tomlkit.parse(broker.config_file.read_text())
        del config["agents"]["app"]["may_call"]["payments"]
        broker.config_file.write_text(tomlkit.dumps(config))
    await wait_for_watches(broker, ["payments"])

    async def is_cancelled():
        advance_clock(decision_polling.CHECK_INTERVAL_SECONDS / 100)
        return await a2a_harness.list_approvals() == ["cancelled"]

    advance_clock(decision_polling.CHECK_INTERVAL_SECONDS)
    await wait_until(is_cancelled)


async def test_decision_before_the_watch_starts_is_detected(oauth, broker, alice, advance_clock, purge_expired_rows):
    approval = await oauth.create_approval()
    await alice.deny(approval["url"])
    advance_clock(62)
    await purge_expired_rows()
    assert await start_watch(broker, get_approval_id(approval)) is WakeReason.NOT_PENDING


async def test_decision_whose_event_is_purged_during_an_outage_is_detected(
    oauth, broker, alice, advance_clock, purge_expired_rows, monkeypatch
):
    is_unreachable = False

    async def drop_feed_responses(path, form, send):
        response = await send()
        if is_unreachable and path == "/approval-feed":
            raise httpx.ReadError("connection lost")
        return response

    async def has_detected_outage():
        return broker.agent("app")._broker.approval_feeds.get()._is_broker_unavailable

    intercept_broker_requests(monkeypatch, drop_feed_responses)
    approval = await oauth.create_approval()
    watch = start_watch(broker, get_approval_id(approval), check_interval=60)
    await wait_for_watches(broker, ["app"])
    is_unreachable = True
    await alice.deny(approval["url"])
    await wait_until(has_detected_outage)
    advance_clock(62)
    await purge_expired_rows()
    await asyncio.sleep(0.1)
    assert not watch.done()  # The check that was due is postponed.
    is_unreachable = False
    assert await watch is WakeReason.NOT_PENDING


async def test_short_requests_are_bounded_and_long_ones_take_no_slot(a2a_harness, broker, monkeypatch):
    monkeypatch.setattr("hopseal.http.request_slots.MAX_CONCURRENT_REQUESTS", 2)
    await a2a_harness.serve_agent("payments", complete_task)
    app, url = broker.agent("app"), broker.url("payments")
    open_counts, peak_counts = Counter(), Counter()
    handle_request = httpx.AsyncHTTPTransport.handle_async_request

    async def count_open_requests(transport, request):
        open_counts[request.url.path] += 1
        peak_counts[request.url.path] = max(peak_counts[request.url.path], open_counts[request.url.path])
        try:
            return await handle_request(transport, request)
        finally:
            open_counts[request.url.path] -= 1

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", count_open_requests)
    await asyncio.gather(
        *(app.list_receipts() for _ in range(5)),
        *(app._create_callee_client(url, read_timeout=10).get(f"{url}/short") for _ in range(5)),
        *(app._create_callee_client(url, read_timeout=3600).get(f"{url}/long") for _ in range(5)),
    )
    await asyncio.gather(*(app._broker.post("approval_feed_endpoint", {}, wait=1) for _ in range(5)))
    assert [peak_counts[path] for path in ("/receipts", "/short", "/long", "/approval-feed")] == [2, 2, 5, 5]
