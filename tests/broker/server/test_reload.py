"""Config reload on SIGHUP, and the idle connection timeout."""

import asyncio
import signal
from pathlib import Path

import pytest

from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.polling import wait_until
from tests.support.processes import run_replica


async def reload_config(process, log_file):
    async def has_reloaded():
        return log_file.read_text().count("Reloaded") > reload_count

    reload_count = log_file.read_text().count("Reloaded")
    process.send_signal(signal.SIGHUP)
    await wait_until(has_reloaded)


def get_resident_pages(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])


async def test_a_reload_applies_to_earlier_paths_and_frees_the_previous_config(broker, oauth, tmp_path):
    config_file = broker.config_file
    log_file = tmp_path / "log"
    extra_agents = "".join(f'\n[agents.a{index}]\njwks_file = "keys/app.jwks.json"\n' for index in range(1000))
    config_file.write_text(config_file.read_text() + extra_agents)
    chain = await oauth.create_chain()
    async with run_replica(config_file, log=log_file) as process:
        initial_pages = get_resident_pages(process)
        for _ in range(3):
            await reload_config(process, log_file)
        warm_pages = get_resident_pages(process)
        for _ in range(8):
            await reload_config(process, log_file)
        assert get_resident_pages(process) - warm_pages < initial_pages * 0.05

        assert_success(await oauth.request_approval(chain["payments"], at=process.at))
        config_file.write_text(config_file.read_text().replace("[agents.travel.may_call]", "[agents.a0.may_call]"))
        await reload_config(process, log_file)
        assert_oauth_error(
            await oauth.request_approval(chain["payments"], at=process.at),
            "invalid_request",
            "agents.travel.may_call.booking",
        )


@pytest.mark.broker(keep_alive_seconds=1)
async def test_an_idle_connection_is_closed_after_keep_alive_seconds(broker):
    async with run_replica(broker.config_file) as process:
        reader, writer = await asyncio.open_connection("127.0.0.1", int(process.at.rpartition(":")[2]))
        writer.write(b"GET /health/live HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert (await asyncio.wait_for(reader.read(), 30)).endswith(b'{"status":"live"}')
        writer.close()
