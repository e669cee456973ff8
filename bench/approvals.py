"""Notification and decision latency under load: `python -m bench.approvals`."""

import asyncio
import contextlib
import resource
import time
from collections.abc import AsyncIterator
from typing import Any

import httpx
import jwt

from bench.deployment import Deployment, deploy_broker
from bench.load import read_response
from bench.timing import Timings
from hopseal.wire.constants import CIBA
from hopseal_broker.testing.loopback import bind_socket, serve_app
from tests.broker.notifications.support import PushReceiver

PENDING_COUNT = 1000
APPROVALS_PER_USER = 100
RUN_COUNT = 200
TIMEOUT_SECONDS = 600


async def _run_long_poll(deployment: Deployment, approval: dict[str, Any], seconds: int, sent: asyncio.Event) -> None:
    """Uses a raw socket, because httpx's pool slows down as it grows and would dominate the measurement."""
    payments, form = deployment.create_client("payments"), {"grant_type": CIBA, "auth_req_id": approval["auth_req_id"]}
    reader, writer = await asyncio.open_connection("127.0.0.1", deployment.port)
    with contextlib.closing(writer):
        while True:
            writer.write(payments.build_request(form, Prefer=f"wait={seconds}"))
            sent.set()
            _, response = await read_response(reader)
            assert b"authorization_pending" in response, response
            seconds = 30


@contextlib.asynccontextmanager
async def hold_pending_approvals(deployment: Deployment, approval_count: int) -> AsyncIterator[None]:
    """Keeps `approval_count` approvals pending, each with a long poll. Set `max_pending` to APPROVALS_PER_USER."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    for pid in (0, deployment.pid):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (max(soft_limit, 2 * approval_count), hard_limit))
    batches = []
    for index in range(approval_count // APPROVALS_PER_USER):
        user = await deployment.local_broker.person(f"waiting-{index}")
        hop = await deployment.create_payments_hop(await deployment.start_chain(user))
        batches.append(await deployment.request_approvals(hop, APPROVALS_PER_USER))
    tasks: list[asyncio.Task[None]] = []
    async with asyncio.TaskGroup() as group:
        for batch in batches:
            sent = [asyncio.Event() for _ in batch]
            for approval, event in zip(batch, sent, strict=True):
                # Stagger the first timeouts, so that polls renew evenly, as those of unrelated agents do.
                tasks.append(group.create_task(_run_long_poll(deployment, approval, 1 + len(tasks) % 30, event)))
            await asyncio.gather(*(event.wait() for event in sent))
            # This request queues behind the polls, so they open no faster than the broker reads them.
            await deployment.create_first_hops(1)
        await asyncio.sleep(1)
        yield
        for task in tasks:
            task.cancel()


async def measure_latencies(deployment: Deployment, receiver: PushReceiver, timings: Timings) -> None:
    alice = await deployment.local_broker.person("alice")
    decision_times: list[float] = []

    async def record_decision_time(request: httpx.Request) -> None:
        if request.url.path.endswith("/approve"):
            decision_times.append(time.perf_counter())

    async def redeem_when_approved(approval: dict[str, Any]) -> None:
        await deployment.redeem(await deployment.poll_approval_token(approval, 30))
        timings.seconds["From Approve to the agent's receipt"].append(time.perf_counter() - decision_times[-1])

    alice.http.event_hooks["request"].append(record_decision_time)
    for _ in range(RUN_COUNT):
        hop = await deployment.create_payments_hop(await deployment.start_chain(alice))
        with timings.measure("From approval request to webhook delivery"):
            approval = await deployment.request_approval(hop)
            await receiver.wait_for_request("/hook")
        agent_task = asyncio.create_task(redeem_when_approved(approval))
        await asyncio.sleep(0.02)  # Let the long poll open.
        await alice.approve(jwt.decode(approval["notice"], options={"verify_signature": False})["url"])
        await agent_task


async def main() -> None:
    timings = Timings()
    receiver = PushReceiver()
    webhook_socket = bind_socket()
    notify = {"people": {"local|alice": [f"json://127.0.0.1:{webhook_socket.getsockname()[1]}/hook"]}}
    async with (
        asyncio.timeout(TIMEOUT_SECONDS),
        serve_app(receiver, webhook_socket),
        deploy_broker(notify=notify, max_pending=APPROVALS_PER_USER, max_asks_per_hour=RUN_COUNT) as deployment,
        hold_pending_approvals(deployment, PENDING_COUNT),
    ):
        await measure_latencies(deployment, receiver, timings)
    print(f"With {PENDING_COUNT} approvals waiting, each with a long poll open:\n")
    timings.print_table()


if __name__ == "__main__":
    asyncio.run(main())
