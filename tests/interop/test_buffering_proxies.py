"""An agent that pauses, behind two real nginx proxies with default settings."""

import asyncio
import contextlib

import httpx
import pytest
from a2a.types import TaskState

import hopseal
from hopseal.a2a.protocol import consent_extension
from hopseal.server import stream_padding
from hopseal_broker.testing import LocalBroker, loopback
from hopseal_trip.payments import PRICE
from tests.interop.openid_client import run_process
from tests.interop.test_nginx import MAIN_CONFIG, nginx  # noqa: F401 - a fixture
from tests.support.a2a_harness import (
    BINDINGS,
    A2AHarness,
    ScriptedExecutor,
    build_agent_message,
    build_card,
    build_send_request,
    full_mesh_config,
    wait_for_notices,
)
from tests.support.polling import wait_until
from tests.support.processes import find_free_port

pytestmark = full_mesh_config

NOTICE_TIMEOUT_SECONDS = 5


@contextlib.asynccontextmanager
async def run_proxy(executable, directory, port, upstream_port):
    directory.mkdir()
    server_config = (
        f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://127.0.0.1:{upstream_port}; }} }}"
    )
    (directory / "hopseal.conf").write_text(server_config)
    (directory / "nginx.conf").write_text(MAIN_CONFIG)
    async with run_process(executable, "-p", directory, "-c", directory / "nginx.conf", "-e", "stderr") as proxy:

        async def is_listening():
            assert proxy.returncode is None, "nginx did not start. Its stderr has the cause."
            return (directory / "nginx.pid").exists()  # Written once the port is bound.

        await wait_until(is_listening)
        yield


@pytest.fixture
async def broker(tmp_path, settings):
    settings["agents"]["payments"] = settings["agents"]["payments"] | {"url": f"http://127.0.0.1:{find_free_port()}"}
    async with LocalBroker(tmp_path, **settings) as broker:
        yield broker


@pytest.fixture
def a2a_harness(broker, provider):
    return A2AHarness(broker, provider)


class TwoPayments:
    """Requests each of two payments when the test releases it, and records the HTTP requests that it receives."""

    def __init__(self, agent):
        self.semaphore, self.requests, self.open_streams = asyncio.Semaphore(0), [], 0
        self._app = hopseal.a2a.serve(agent, build_card(), ScriptedExecutor(self.execute))

    async def execute(self, context, updater):
        await updater.start_work()
        for key in ("first", "second"):
            await self.semaphore.acquire()
            await hopseal.caller().approve(PRICE, key=key)
        await updater.complete(build_agent_message(updater, "Paid"))

    async def __call__(self, scope, receive, send):
        is_stream = (b"accept", b"text/event-stream") in scope.get("headers", ())
        self.requests.append(scope.get("path"))
        self.open_streams += is_stream
        try:
            await self._app(scope, receive, send)
        finally:
            self.open_streams -= is_stream

    async def is_streaming(self):
        return self.open_streams > 0

    async def has_no_stream(self):
        return self.open_streams == 0


@pytest.fixture
async def payments(nginx, broker, tmp_path):  # noqa: F811
    agent, inner_port = TwoPayments(broker.agent("payments")), find_free_port()
    with loopback.bind_socket() as server_socket:
        async with (
            loopback.serve_app(agent, server_socket),
            run_proxy(nginx, tmp_path / "inner", inner_port, server_socket.getsockname()[1]),
            run_proxy(nginx, tmp_path / "outer", httpx.URL(broker.url("payments")).port, inner_port),
        ):
            yield agent


@pytest.mark.parametrize("is_padded", [True, False], ids=["serve", "no padding"])
async def test_a_delegation_receives_each_notice_within_the_timeout(
    a2a_harness, alice, payments, monkeypatch, is_padded
):
    if not is_padded:  # As any other streaming callee.
        monkeypatch.setattr(stream_padding, "PADDING", b"")
    task = await a2a_harness.send("payments")
    async with contextlib.aclosing(task.follow()) as updates:
        notice_urls = []

        async def read_new_notice():
            async for notices in updates:
                if notices and notices[0].url not in notice_urls:
                    return notices[0].url
            raise AssertionError(f"The task ended without a new notice: {task.text}")

        for _ in range(2):
            reader = asyncio.create_task(read_new_notice())
            if not notice_urls:
                await wait_until(payments.is_streaming)
            payments.semaphore.release()
            notice_urls.append(await asyncio.wait_for(reader, NOTICE_TIMEOUT_SECONDS))
            await alice.approve(notice_urls[-1])
    assert ((await task.result()).text, len(task.receipts)) == ("Paid", 2)


async def test_a_paused_task_behind_proxies_is_not_polled(a2a_harness, alice, payments):
    payments.semaphore.release()
    task = await a2a_harness.send("payments")
    (notice,) = await wait_for_notices(task)
    await wait_until(payments.has_no_stream)
    result = asyncio.create_task(task.result())
    await wait_until(payments.is_streaming)
    request_count = len(payments.requests)
    await asyncio.sleep(3)  # Longer than it takes to detect buffering and start polling.
    assert len(payments.requests) == request_count
    await alice.deny(notice.url)
    with pytest.raises(hopseal.NotApproved):
        await result


@pytest.mark.parametrize("binding", BINDINGS)
async def test_a_stock_streaming_client_receives_each_notice_within_the_timeout(a2a_harness, alice, payments, binding):
    async with a2a_harness.open_stock_client("payments", binding, streaming=True) as client:
        events = client.send_message(build_send_request())
        for _ in range(2):
            payments.semaphore.release()
            async with asyncio.timeout(NOTICE_TIMEOUT_SECONDS):
                while True:
                    status = (await anext(events)).status_update.status
                    if consent_extension.list_unverified_tokens(status, "notices"):
                        break
            await alice.approve(status.message.parts[0].text.split()[-1])
        *_, last = [event async for event in events]
    assert last.status_update.status.state == TaskState.TASK_STATE_COMPLETED
