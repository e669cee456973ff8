"""An agent rejects a revoked hop, and terminates the tasks and streams that run under it."""

import asyncio
import contextlib

import httpx
import pytest
from a2a.client import ClientConfig, create_client
from a2a.types import GetTaskRequest, SubscribeToTaskRequest, TaskState

import hopseal
from hopseal.wire.dpop import make_proof
from tests.support.a2a_harness import BINDINGS, build_agent_message, build_card, full_mesh_config, wait_for_notices
from tests.support.polling import wait_until
from tests.support.processes import run_broker_command
from tests.support.signing import decode_claims, decode_header

pytestmark = full_mesh_config


async def run_forever(context, task):
    await task.start_work()
    await asyncio.Event().wait()


async def list_tasks_with_token(broker, token, agent="travel"):
    url = f"{broker.url(agent)}/tasks"
    proof = make_proof(broker.keys["app"], "GET", url, token=token)
    async with httpx.AsyncClient(timeout=30) as http:
        return await http.get(url, headers={"Authorization": f"DPoP {token}", "DPoP": proof, "A2A-Version": "1.0"})


async def wait_for_rejection(broker, token, reason):
    async def is_rejected():
        return reason in (await list_tasks_with_token(broker, token)).text

    await wait_until(is_rejected)


async def wait_for_task_state(a2a_harness, task_id, state):
    async with a2a_harness.open_stock_client("travel") as client:

        async def has_state():
            return (await client.get_task(GetTaskRequest(id=task_id))).status.state == state

        await wait_until(has_state)


async def test_revoked_hop_is_rejected_even_after_an_agent_restart(a2a_harness, broker):
    executor = await a2a_harness.serve_agent("travel", run_forever)
    chain = await a2a_harness.start_chain("travel")
    token = await chain.auth(a2a_harness.url("travel")).token()
    assert (await list_tasks_with_token(broker, token)).status_code == 200
    await chain.end()
    await wait_for_rejection(broker, token, "has been revoked")

    restarted = hopseal.Agent(
        issuer=broker.issuer, agent_id="travel", key=broker.keys["travel"], url=a2a_harness.url("travel")
    )
    executor.slot.replace(hopseal.a2a.serve(restarted, build_card(), executor))
    assert "has been revoked" in (await list_tasks_with_token(broker, token)).text
    await restarted.aclose()


async def test_feed_catches_up_after_a_broker_outage(a2a_harness, broker):
    await a2a_harness.serve_agent("travel", run_forever)
    chain = await a2a_harness.start_chain("travel")
    token = await chain.auth(a2a_harness.url("travel")).token()
    await list_tasks_with_token(broker, token)
    async with broker.stopped():
        await run_broker_command(broker, "chain", "revoke", chain.id)
        assert (await list_tasks_with_token(broker, token)).status_code == 200
    await wait_for_rejection(broker, token, "has been revoked")


async def test_revoking_a_chain_stops_every_agent_in_it_after_their_hops_have_expired(
    a2a_harness, broker, advance_clock
):
    executor_stopped = asyncio.Event()

    async def execute(context, task):
        try:
            await hopseal.caller().approve(hopseal.Payment("1", "EUR", {"id": "1", "name": "One"}))
        finally:
            executor_stopped.set()

    await a2a_harness.serve_chain(execute)
    chain = await a2a_harness.start_chain("travel")
    task = await chain.send(a2a_harness.url("travel"), "Go")
    await wait_for_notices(task)
    advance_clock(200)
    await run_broker_command(broker, "chain", "revoke", chain.id)
    with pytest.raises(hopseal.NotApproved, match="revoked"):
        await task.result()
    await executor_stopped.wait()


@pytest.mark.parametrize("waits_for_input", [False, True])
async def test_revocation_cancels_only_the_task_of_the_revoked_hop(a2a_harness, waits_for_input):
    async def request_input(context, task):
        await task.requires_input(build_agent_message(task, "Where to?"))

    await a2a_harness.serve_agent("travel", request_input if waits_for_input else run_forever)
    chain, other_task = await a2a_harness.start_chain("travel"), await a2a_harness.send("travel")
    task = await chain.send(a2a_harness.url("travel"), "Go")
    open_state = TaskState.TASK_STATE_INPUT_REQUIRED if waits_for_input else TaskState.TASK_STATE_WORKING
    await wait_for_task_state(a2a_harness, task.task_id, open_state)
    await chain.end()
    await wait_for_task_state(a2a_harness, task.task_id, TaskState.TASK_STATE_CANCELED)
    await wait_for_task_state(a2a_harness, other_task.task_id, open_state)


@contextlib.asynccontextmanager
async def open_stream(a2a_harness, binding="JSONRPC"):
    """Subscribe from a new chain to another chain's task. Yield the new chain and the task that reads the stream."""
    await a2a_harness.serve_agent("travel", run_forever)
    task, chain = await a2a_harness.send("travel"), await a2a_harness.start_chain("travel")
    async with httpx.AsyncClient(auth=chain.auth(a2a_harness.url("travel")), timeout=60) as http:
        config = ClientConfig(httpx_client=http, supported_protocol_bindings=[binding])
        events = (await create_client(a2a_harness.url("travel"), config)).subscribe(
            SubscribeToTaskRequest(id=task.task_id)
        )
        await anext(events)

        async def read_events():
            return [event async for event in events]

        yield chain, asyncio.create_task(read_events())


@pytest.mark.parametrize("binding", BINDINGS)
async def test_a_stream_closes_when_its_hop_is_revoked(a2a_harness, binding):
    async with open_stream(a2a_harness, binding) as (chain, reader_task):
        await chain.end()
        assert all(event.HasField("status_update") for event in await reader_task)


async def test_a_stream_outlasts_its_hop_but_not_its_chain(a2a_harness, broker, advance_clock):
    async with open_stream(a2a_harness) as (_, reader_task):
        for _ in range(2):  # Each revocation triggers a feed response, as a long poll's timeout would in real time.
            advance_clock(100)
            await (await a2a_harness.start_chain("travel")).end()
            await asyncio.sleep(0.7)
        assert not reader_task.done()
        advance_clock(3600)
        await reader_task


async def test_stream_closes_after_the_feed_timeout_and_the_delegation_resubscribes(a2a_harness, broker, advance_clock):
    finish = asyncio.Event()

    async def execute(context, task):
        await task.start_work()
        await finish.wait()
        await task.complete(build_agent_message(task, "Done at last"))

    await a2a_harness.serve_agent("booking", execute)
    result_task = asyncio.create_task((await a2a_harness.send("booking")).result())
    async with open_stream(a2a_harness) as (_, reader_task), broker.stopped():
        advance_clock(121)
        await reader_task
    finish.set()
    assert (await result_task).text == "Done at last"


async def test_withdrawing_a_key_terminates_and_rejects_requests_with_forged_tokens(a2a_harness, broker):
    async def stream_forever(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"9")]})
            await send({"type": "http.response.body", "body": b"part", "more_body": True})
            response_started.set()
            await asyncio.Event().wait()

    response_started = asyncio.Event()
    await broker.host("travel", hopseal.Middleware(stream_forever, broker.agent("travel")))
    token = await (await a2a_harness.start_chain("travel")).auth(a2a_harness.url("travel")).token()
    forged = broker.broker.keys.sign(decode_header(token)["typ"], decode_claims(token) | {"jti": "not-on-record"})
    reader_task = asyncio.create_task(list_tasks_with_token(broker, forged))
    await response_started.wait()
    await run_broker_command(broker, "key", "rotate", "--now")
    with pytest.raises(httpx.RemoteProtocolError):
        await reader_task
    assert "unknown key" in (await list_tasks_with_token(broker, forged)).text
