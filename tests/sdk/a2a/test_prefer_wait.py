"""`Prefer: wait` and connection reuse, which reduce the round trips of a short task."""

import asyncio

import pytest
from a2a.types import TaskState
from sqlmodel import select

import hopseal
from hopseal.a2a.server import prefer_wait
from hopseal.client.broker_client import BrokerClient
from hopseal_broker.store.models import RevokedHop
from tests.support.a2a_harness import build_send_request, complete_task, full_mesh_config, send_and_get_last_event
from tests.support.polling import wait_until

pytestmark = full_mesh_config


@pytest.fixture
def long_wait_timeout(monkeypatch):
    """Prevent a short task from exceeding MAX_WAIT_SECONDS on a loaded machine."""
    monkeypatch.setattr(prefer_wait, "MAX_WAIT_SECONDS", 60)


def create_recording_proxy(app, request_scopes, *extra_headers):
    async def record_request(scope, receive, send):
        async def add_headers(send_request):
            if "status" in send_request:
                send_request = {**send_request, "headers": [*send_request["headers"], *extra_headers]}
            await send(send_request)

        request_scopes.append(dict(scope))
        await app(scope, receive, add_headers)

    return record_request


async def test_short_tasks_take_one_request_each_and_share_a_connection_but_no_cookie(a2a_harness, long_wait_timeout):
    scripted_executor = await a2a_harness.serve_agent("travel", complete_task)
    request_scopes = []
    scripted_executor.slot.app = create_recording_proxy(
        scripted_executor.slot.app, request_scopes, (b"set-cookie", b"session=other-user")
    )
    for user in ("alice", "bob"):
        assert (await a2a_harness.send("travel", user=user)).text == "Done"
    alice_request, bob_request = [scope for scope in request_scopes if scope["method"] == "POST"]
    assert alice_request["client"] == bob_request["client"]
    assert b"cookie" not in dict(bob_request["headers"])


async def test_a_pause_is_returned_without_waiting(a2a_harness, alice, long_wait_timeout):
    await a2a_harness.serve_agent("payments", a2a_harness.pay)
    assert len((await a2a_harness.send("payments")).notices) == 1


async def test_a_slow_task_is_returned_before_it_ends(a2a_harness):
    may_complete = asyncio.Event()

    async def complete_after_event(context, updater):
        await updater.start_work()
        await may_complete.wait()
        await complete_task(context, updater)

    await a2a_harness.serve_agent("travel", complete_after_event)
    delegation = await a2a_harness.send("travel")
    assert delegation.task.status.state == TaskState.TASK_STATE_WORKING
    may_complete.set()
    assert (await delegation.result()).text == "Done"


async def test_a_request_without_prefer_wait_returns_immediately(a2a_harness, long_wait_timeout):
    async def run_forever(context, updater):
        await updater.start_work()
        await asyncio.Event().wait()

    await a2a_harness.serve_agent("travel", run_forever)
    send_request = build_send_request()
    send_request.configuration.return_immediately = True
    async with a2a_harness.open_stock_client("travel") as client:
        assert (await send_and_get_last_event(client, send_request)).task.status.state == TaskState.TASK_STATE_SUBMITTED


@pytest.mark.parametrize("outage_count", [0, 1])
async def test_an_agent_revokes_a_completed_tasks_hop_though_its_caller_does_not(
    a2a_harness, broker, monkeypatch, outage_count
):
    original_revoke = BrokerClient.revoke_and_list_receipts
    failures = [hopseal.BrokerUnavailable("Unavailable.")] * outage_count

    async def fail_then_revoke(agent, token):
        if failures:
            raise failures.pop()
        return await original_revoke(agent, token)

    monkeypatch.setattr(BrokerClient, "revoke_and_list_receipts", fail_then_revoke)
    await a2a_harness.serve_agent("travel", a2a_harness.relay("booking"))
    await a2a_harness.serve_agent("booking", complete_task)
    async with a2a_harness.open_stock_client("travel") as client:
        event = await send_and_get_last_event(client, build_send_request())
        assert event.task.status.state == TaskState.TASK_STATE_COMPLETED

    async def list_revoked_audiences():
        return await broker.broker.store.read(lambda connection: connection.scalars(select(RevokedHop.audience)).all())

    await wait_until(list_revoked_audiences)
    assert await list_revoked_audiences() == ["booking"]
