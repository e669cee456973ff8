"""A message runs at most once, a context has one owner, and every pause has a timeout."""

import asyncio

import httpx
import pytest
from a2a.types import GetTaskRequest, TaskState
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError, UnsupportedOperationError

import hopseal
from tests.support.a2a_harness import (
    BINDINGS,
    build_agent_message,
    build_card,
    build_send_request,
    complete_task,
    full_mesh_config,
    request_input,
    send_and_get_last_event,
    send_and_get_task,
    wait_for_task_state,
)

pytestmark = full_mesh_config


async def test_an_unguarded_agent_has_no_deduplication_ownership_or_pause_timeout(a2a_harness, advance_clock):
    scripted_executor = await a2a_harness.serve_unguarded_agent("travel", request_input)
    send_request = build_send_request(context_id="trip")
    async with (
        a2a_harness.open_stock_client("travel") as alice,
        a2a_harness.open_stock_client("travel", user="bob") as bob,
    ):
        first, second = [(await send_and_get_last_event(alice, send_request)).task for _ in range(2)]
        assert scripted_executor.runs == 2
        assert first.id != second.id
        assert (await send_and_get_task(bob, context_id="trip", reference_task_ids=[first.id])).context_id == "trip"
    advance_clock(3601)
    await asyncio.sleep(0.7)
    async with a2a_harness.open_stock_client("travel") as alice:
        assert (await alice.get_task(GetTaskRequest(id=first.id))).status.state == TaskState.TASK_STATE_INPUT_REQUIRED


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("binding", BINDINGS)
async def test_a_repeated_message_gets_the_first_result_even_in_a_race(a2a_harness, binding, streaming):
    async def complete_after_delay(context, updater):
        await updater.start_work()
        await asyncio.sleep(0.1)
        await updater.complete()

    scripted_executor = await a2a_harness.serve_agent("travel", complete_after_delay)
    send_request = build_send_request()
    async with a2a_harness.open_stock_client("travel", binding, streaming=streaming) as client:
        final_events = [
            *await asyncio.gather(*(send_and_get_last_event(client, send_request) for _ in range(5))),
            await send_and_get_last_event(client, send_request),
        ]
    final_events = [event.task if event.HasField("task") else event.status_update for event in final_events]
    assert len({getattr(event, "id", "") or event.task_id for event in final_events}) == scripted_executor.runs == 1
    assert {event.status.state for event in final_events} == {TaskState.TASK_STATE_COMPLETED}
    async with a2a_harness.open_stock_client("travel", binding, user="bob") as bob:
        await send_and_get_last_event(bob, send_request)
    assert scripted_executor.runs == 2


async def test_a_repeated_message_gets_the_first_reply_or_the_continued_task(a2a_harness):
    async def reply_or_run_task(context, updater):
        if context.get_user_input() == "Chat":
            return await updater.event_queue.enqueue_event(
                build_agent_message(updater, f"Reply {scripted_executor.runs}")
            )
        if context.current_task:
            return await complete_task(context, updater)
        return await request_input(context, updater)

    scripted_executor = await a2a_harness.serve_agent("travel", reply_or_run_task)
    chat_request = build_send_request("Chat")
    async with a2a_harness.open_stock_client("travel") as client:
        first_event = await send_and_get_last_event(client, chat_request)
        repeated_event = await send_and_get_last_event(client, chat_request)
        assert first_event.message == repeated_event.message

        task = await send_and_get_task(client)
        follow_up = build_send_request(task_id=task.id)
        first_event = await send_and_get_last_event(client, follow_up)
        repeated_event = await send_and_get_last_event(client, follow_up)
        assert first_event.task == repeated_event.task
    assert scripted_executor.runs == 3


async def test_a_rejected_message_may_be_sent_again(a2a_harness):
    scripted_executor = await a2a_harness.serve_agent("travel", complete_task)
    send_request = build_send_request(reference_task_ids=["missing"])
    async with a2a_harness.open_stock_client("travel") as client:
        with pytest.raises(TaskNotFoundError):
            await send_and_get_last_event(client, send_request)
        del send_request.message.reference_task_ids[:]
        await send_and_get_last_event(client, send_request)
    assert scripted_executor.runs == 1


@pytest.mark.parametrize("other_caller", [{"user": "bob"}, {"app": "mallory"}])
async def test_a_context_and_a_referenced_task_are_restricted_to_their_owner(a2a_harness, broker, other_caller):
    scripted_executor = await a2a_harness.serve_agent("travel", complete_task)
    async with (
        a2a_harness.open_stock_client("travel") as owner_client,
        a2a_harness.open_stock_client("travel", **other_caller) as other_client,
    ):
        generated_context_task = await send_and_get_task(owner_client)
        chosen_context_task = await send_and_get_task(owner_client, context_id="trip")
        with pytest.raises(InvalidParamsError, match="not available"):
            await send_and_get_task(other_client, context_id=chosen_context_task.context_id)
        with pytest.raises(TaskNotFoundError):
            await send_and_get_task(other_client, reference_task_ids=[generated_context_task.id])
        await send_and_get_task(owner_client, context_id="trip", reference_task_ids=[generated_context_task.id])

        scripted_executor.slot.replace(hopseal.a2a.serve(broker.agent("travel"), build_card(), scripted_executor))
        with pytest.raises(InvalidParamsError, match="not available"):
            await send_and_get_task(other_client, context_id=generated_context_task.context_id)
        assert (
            await send_and_get_task(owner_client, context_id=generated_context_task.context_id)
        ).context_id == generated_context_task.context_id
    assert scripted_executor.runs == 4


@pytest.mark.parametrize("keeps_running", [False, True])
async def test_a_pause_for_the_caller_times_out(a2a_harness, advance_clock, keeps_running):
    async def pause_task(context, updater):
        if keeps_running:
            await updater.requires_auth()
            await asyncio.sleep(3600)
        else:
            await updater.requires_input()

    await a2a_harness.serve_agent("travel", pause_task, pause_seconds=60)
    async with a2a_harness.open_stock_client("travel") as client:
        task = await send_and_get_task(client)
        advance_clock(61)
        failed_task = await wait_for_task_state(client, task.id, TaskState.TASK_STATE_FAILED)
    assert "waited too long" in failed_task.status.message.parts[0].text


async def test_a_task_that_is_left_working_stays_in_its_chain_and_times_out(a2a_harness, advance_clock):
    async def start_work_and_return(context, updater):
        await updater.start_work()

    scripted_executor = await a2a_harness.serve_agent("travel", start_work_and_return, pause_seconds=60)
    async with (
        a2a_harness.open_stock_client("travel") as client,
        a2a_harness.open_stock_client("travel") as other_chain_client,
    ):
        task = await send_and_get_task(client)
        with pytest.raises(UnsupportedOperationError):
            await send_and_get_task(other_chain_client, task_id=task.id)
        advance_clock(61)
        await wait_for_task_state(client, task.id, TaskState.TASK_STATE_FAILED)
    assert scripted_executor.runs == 1


@pytest.mark.parametrize(
    ("metadata", "expected_status", "expected_message"),
    [('{"a": 1e999}', 400, "JSON cannot"), (f'{{"a": "{"x" * 1000}"}}', 413, "larger than")],
)
async def test_an_oversized_or_unserializable_message_is_not_executed(
    a2a_harness, metadata, expected_status, expected_message
):
    scripted_executor = await a2a_harness.serve_agent("travel", complete_task, max_body_bytes=1000)
    url = a2a_harness.url("travel")
    body = (
        f'{{"message": {{"messageId": "1", "role": "ROLE_USER", "parts": [{{"text": "Go"}}], "metadata": {metadata}}}}}'
    )
    async with httpx.AsyncClient(
        auth=(await a2a_harness.start_chain("travel")).auth(url), headers={"A2A-Version": "1.0"}
    ) as http:
        response = await http.post(f"{url}/message:send", content=body, headers={"Content-Type": "application/json"})
    assert response.status_code == expected_status
    assert expected_message in response.text
    assert scripted_executor.runs == 0
