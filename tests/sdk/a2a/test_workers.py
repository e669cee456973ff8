"""Several workers of one agent, with their tasks in one database."""

import asyncio
import contextlib
import os
import sys

import httpx
import pytest
from a2a.server.tasks import DatabaseTaskStore
from a2a.types import CancelTaskRequest, GetTaskRequest, TaskState
from a2a.utils.errors import InvalidParamsError
from sqlalchemy.ext.asyncio import create_async_engine

import hopseal
from hopseal.wire.dpop import make_proof
from hopseal_broker.testing.loopback import bind_socket, serve_app
from hopseal_trip.payments import PRICE
from tests.support.a2a_harness import (
    ReplaceableApp,
    ScriptedExecutor,
    build_card,
    build_send_request,
    complete_task,
    full_mesh_config,
    request_input,
    send_and_get_last_event,
    send_and_get_task,
    wait_for_task_state,
)
from tests.support.polling import wait_until
from tests.support.processes import find_free_port

pytestmark = full_mesh_config

WORKER_SCRIPT = """
import sys, hopseal, uvicorn
from a2a.server.tasks import DatabaseTaskStore
from sqlalchemy.ext.asyncio import create_async_engine
from hopseal_trip.payments import PRICE
from tests.support.a2a_harness import ScriptedExecutor, build_card

async def pay_twice(context, task):
    for key in ("deposit", "rest"):
        await hopseal.caller().approve(PRICE, key=key)

store = DatabaseTaskStore(create_async_engine(sys.argv[1]))
app = hopseal.a2a.serve(hopseal.Agent.from_env(), build_card(), ScriptedExecutor(pay_twice), task_store=store)
uvicorn.run(app, port=int(sys.argv[2]), log_level="error")
"""


class WorkerPool:
    """A load balancer for one agent, which routes every request to the most recently started worker."""

    def __init__(self, broker, database_url, stack):
        self.broker = broker
        self.database_url = database_url
        self._stack = stack
        self._current_worker = ReplaceableApp(None)

    async def start_worker(self, body):
        configured_agent = self.broker.agent("payments")
        agent = hopseal.Agent(
            issuer=configured_agent.issuer,
            agent_id=configured_agent.id,
            key=configured_agent.key,
            url=configured_agent.url,
        )
        engine = create_async_engine(self.database_url)
        scripted_executor = ScriptedExecutor(body)
        self._stack.push_async_callback(engine.dispose)
        self._stack.push_async_callback(agent.aclose)
        store = DatabaseTaskStore(engine)
        await store.initialize()
        scripted_executor.app = hopseal.a2a.serve(agent, build_card(), scripted_executor, task_store=store)
        scripted_executor.exit_stack = await self._stack.enter_async_context(contextlib.AsyncExitStack())
        await scripted_executor.exit_stack.enter_async_context(serve_app(scripted_executor.app, bind_socket()))

        self._current_worker.app = scripted_executor.app
        return scripted_executor

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            await self._current_worker(scope, receive, send)


@pytest.fixture(params=["sqlite", "postgresql"])
async def workers(request, broker, tmp_path):
    url = f"sqlite+aiosqlite:///{tmp_path}/tasks.db"
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres").create_database().replace("://", "+psycopg://")
    async with contextlib.AsyncExitStack() as stack:
        workers = WorkerPool(broker, url, stack)
        await broker.host("payments", workers)
        yield workers


async def test_workers_share_used_proofs_message_ids_and_context_owners(a2a_harness, broker, workers):
    first_executor = await workers.start_worker(complete_task)
    send_request = build_send_request(context_id="trip")
    url = f"{a2a_harness.url('payments')}/tasks"
    token = await (await a2a_harness.start_chain("payments")).auth(a2a_harness.url("payments")).token()
    headers = {"Authorization": f"DPoP {token}", "DPoP": make_proof(broker.keys["app"], "GET", url, token=token)}
    async with (
        a2a_harness.open_stock_client("payments") as client,
        httpx.AsyncClient(headers={"A2A-Version": "1.0"}) as http,
    ):
        task = (await send_and_get_last_event(client, send_request)).task
        assert (await http.get(url, headers=headers)).status_code == 200
        second_executor = await workers.start_worker(complete_task)
        assert "used before" in (await http.get(url, headers=headers)).text
        assert (await send_and_get_last_event(client, send_request)).task.id == task.id
    async with a2a_harness.open_stock_client("payments", user="bob") as bob:
        with pytest.raises(InvalidParamsError, match="not available"):
            await send_and_get_task(bob, context_id="trip")
    assert first_executor.runs == 1
    assert second_executor.runs == 0


async def test_a_cancellation_at_another_worker_returns_after_the_approval_is_cancelled(a2a_harness, workers):
    await workers.start_worker(a2a_harness.pay)
    async with a2a_harness.open_stock_client("payments") as client:
        task = await send_and_get_task(client)
        await workers.start_worker(a2a_harness.pay)
        cancelled_task = await client.cancel_task(CancelTaskRequest(id=task.id))
    assert cancelled_task.status.state == TaskState.TASK_STATE_CANCELED
    assert await a2a_harness.list_approvals() == ["cancelled"]


async def test_a_task_is_followed_at_another_worker(a2a_harness, workers, alice):
    await workers.start_worker(a2a_harness.pay)
    delegation = await a2a_harness.send("payments")
    await workers.start_worker(a2a_harness.pay)
    async for notices in delegation.follow():
        for notice in notices:
            await alice.approve(notice.url)
    assert delegation.text == "Paid"
    assert len(a2a_harness.charges) == 1


async def test_a_task_continued_at_another_worker_does_not_pay_again(a2a_harness, workers, alice):
    async def pay_then_request_input(context, updater):
        a2a_harness.charges.append(await hopseal.caller().approve(PRICE))
        await updater.requires_input()

    await workers.start_worker(pay_then_request_input)
    delegation = await a2a_harness.send("payments")
    await alice.approve(await alice.wait_for_next_request())
    await delegation.result()
    await workers.start_worker(pay_then_request_input)
    async with a2a_harness.open_stock_client("payments") as later_chain_client:
        failed_task = await send_and_get_task(later_chain_client, task_id=delegation.task_id)
    assert "redeemed already" in failed_task.status.message.parts[0].text
    assert await a2a_harness.list_approvals() == ["redeemed"]
    assert len(a2a_harness.charges) == 1


async def test_a_task_whose_hop_was_revoked_while_no_worker_ran_is_cancelled(a2a_harness, workers, advance_clock):
    first_executor = await workers.start_worker(request_input)
    chain = await a2a_harness.start_chain("payments")
    delegation = await (await chain.send(a2a_harness.url("payments"), "Go")).result()
    await first_executor.exit_stack.aclose()
    advance_clock(600)
    await chain.end()
    await workers.start_worker(request_input)
    async with a2a_harness.open_stock_client("payments") as client:
        await wait_for_task_state(client, delegation.task_id, TaskState.TASK_STATE_CANCELED)


async def test_a_killed_workers_task_fails_with_its_receipts_and_its_approval_is_cancelled(
    a2a_harness, broker, workers, alice, tmp_path, advance_clock
):
    surviving_executor = await workers.start_worker(complete_task)
    port = find_free_port()
    url = a2a_harness.url("payments")
    (tmp_path / "key.pem").write_bytes(broker.keys["payments"].to_pem())
    settings = {"ISSUER": broker.issuer, "AGENT_ID": "payments", "KEY_FILE": f"{tmp_path}/key.pem", "AGENT_URL": url}
    environment = os.environ | {f"HOPSEAL_{name}": value for name, value in settings.items()}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", WORKER_SCRIPT, workers.database_url, f"{port}", env=environment
    )
    try:
        token = await (await a2a_harness.start_chain("payments")).auth(url).token()
        body = {"message": {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "Go"}]}}
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=30) as http:

            async def is_listening():
                with contextlib.suppress(httpx.ConnectError):
                    return await http.get("/")

            await wait_until(is_listening)
            proof = make_proof(broker.keys["app"], "POST", f"{url}/message:send", token=token)
            headers = {"Authorization": f"DPoP {token}", "DPoP": proof, "A2A-Version": "1.0"}
            task_id = (await http.post("/message:send", json=body, headers=headers)).json()["task"]["id"]
        deposit_url = await alice.wait_for_next_request()
        await alice.approve(deposit_url)
        balance_url = await alice.wait_for_next_request()
        async with a2a_harness.open_stock_client("payments") as client:

            async def is_paused_again():
                return balance_url in str((await client.get_task(GetTaskRequest(id=task_id))).status)

            await wait_until(is_paused_again)
    finally:
        process.kill()
        await process.wait()
    advance_clock(11)
    async with a2a_harness.open_stock_client("payments") as client:
        failed_task = await wait_for_task_state(client, task_id, TaskState.TASK_STATE_FAILED)
    assert deposit_url.rpartition("/")[2] in failed_task.status.message.parts[-1].text
    assert await a2a_harness.list_approvals() == ["cancelled", "redeemed"]
    assert surviving_executor.runs == 0


async def test_a_follow_up_waits_for_the_previous_workers_execution_to_return(a2a_harness, workers):
    async def request_input_then_sleep(context, updater):
        await request_input(context, updater)
        await asyncio.sleep(1)

    await workers.start_worker(request_input_then_sleep)
    async with a2a_harness.open_stock_client("payments") as client:
        task = await send_and_get_task(client)
        await workers.start_worker(complete_task)
        assert (await send_and_get_task(client, task_id=task.id)).status.state == TaskState.TASK_STATE_COMPLETED
