"""How an executor's messages, exceptions and threads affect its task."""

import asyncio
import concurrent.futures

import httpx
import pytest
from a2a.types import TaskState
from starlette.responses import PlainTextResponse

import hopseal
from hopseal import threads
from hopseal_trip.payments import PRICE
from tests.support.a2a_harness import build_agent_message, full_mesh_config, send_and_get_task, wait_for_notices
from tests.support.sample_config import CHARGE

pytestmark = full_mesh_config


@pytest.mark.parametrize(
    ("last_step", "expected_state", "expected_text"),
    [
        ("failed", "FAILED", "Outcome"),
        ("requires_input", "INPUT_REQUIRED", "Outcome"),
        ("complete", "COMPLETED", "Outcome"),
        ("raise", "FAILED", "The agent failed"),
        ("return", "COMPLETED", "Checking again"),
    ],
)
async def test_a_message_after_task_creation_is_a_progress_update_unless_it_is_the_last_event(
    a2a_harness, last_step, expected_state, expected_text
):
    async def report_progress(context, updater):
        await updater.start_work()
        for text in ("Checking", "Checking again"):
            await updater.event_queue.enqueue_event(build_agent_message(updater, text))
        if last_step == "raise":
            raise RuntimeError
        if last_step != "return":
            await getattr(updater, last_step)(build_agent_message(updater, "Outcome"))

    await a2a_harness.serve_agent("travel", report_progress)
    async with a2a_harness.open_stock_client("travel") as client:
        status = (await send_and_get_task(client)).status
    assert TaskState.Name(status.state) == f"TASK_STATE_{expected_state}"
    assert status.message.parts[0].text.startswith(expected_text)


@pytest.mark.parametrize("is_reversed", [False, True])
async def test_every_error_of_a_group_is_logged_and_the_denial_reaches_the_caller(a2a_harness, caplog, is_reversed):
    async def raise_group(context, updater):
        errors = [hopseal.NotApproved("denied"), ExceptionGroup("inner", [RuntimeError("the card reader broke")])]
        raise ExceptionGroup("outer", errors[::-1] if is_reversed else errors)

    await a2a_harness.serve_agent("travel", raise_group)
    delegation = await a2a_harness.send("travel")
    with pytest.raises(hopseal.NotApproved, match="denied"):
        await delegation.result()
    assert "the card reader broke" in caplog.text
    assert "The user denied the request" in caplog.text
    assert "card reader" not in str(delegation.task)


@pytest.mark.broker(agents={"app": {"may_call": {"mallory": [CHARGE]}}})
async def test_a_threaded_tool_may_run_its_own_event_loop_and_later_users_are_unaffected(a2a_harness, broker, alice):
    async def call_service():
        async with httpx.AsyncClient(auth=hopseal.caller().auth(a2a_harness.url("payments"))) as http:
            return (await http.get(a2a_harness.url("payments"))).text

    def run_tool():
        return f"{asyncio.run(hopseal.caller().approve(PRICE)).amount} {asyncio.run(call_service())}"

    async def use_tool(context, updater):
        is_threaded = context.get_user_input() == "threaded"
        text = await asyncio.to_thread(run_tool) if is_threaded else (await hopseal.caller().approve(PRICE)).amount
        await updater.complete(build_agent_message(updater, text))

    async def respond_with_principal(scope, receive, send):
        if scope["type"] == "http":
            await PlainTextResponse(hopseal.caller().principal)(scope, receive, send)

    await broker.host("payments", hopseal.Middleware(respond_with_principal, broker.agent("payments")))
    await a2a_harness.serve_agent("mallory", use_tool)
    users = {"alice": alice, "bob": await broker.person("corp|bob")}
    for name, message, expected in (("alice", "threaded", "412.50 corp|alice"), ("bob", "direct", "412.50")):
        delegation = await a2a_harness.send("mallory", message, user=name)
        await users[name].approve((await wait_for_notices(delegation))[0].url)
        assert (await delegation.result()).text == expected


async def test_a_tool_that_blocks_the_agents_loop_gets_an_error_and_requests_nothing(a2a_harness, monkeypatch, caplog):
    monkeypatch.setattr(threads, "START_TIMEOUT_SECONDS", 0.05)

    async def block_loop(context, updater):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(asyncio.run, hopseal.caller().approve(PRICE)).result()

    await a2a_harness.serve_agent("payments", block_loop)
    with pytest.raises(hopseal.DelegationFailed):
        await (await a2a_harness.send("payments")).result()
    assert "run the function with asyncio.to_thread" in caplog.text
    assert await a2a_harness.list_approvals() == []


async def test_an_app_may_use_one_agent_from_successive_event_loops(a2a_harness):
    for _ in range(3):
        assert (await asyncio.to_thread(asyncio.run, a2a_harness.start_chain("travel"))).principal == "corp|alice"
