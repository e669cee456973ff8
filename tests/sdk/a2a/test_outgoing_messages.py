"""The IDs and extensions of the messages that a delegation sends."""

import asyncio
import copy

import pytest
from a2a.types import Message, Part, TaskState

import hopseal
from hopseal.a2a.client import follow_up
from hopseal.wire.constants import CONSENT_EXTENSION
from tests.sdk.a2a.support import (
    unsigned_booking_config,
)
from tests.support.a2a_harness import build_agent_message, build_card, complete_task, full_mesh_config, request_input

pytestmark = full_mesh_config

EXTENSION = "https://extensions.test/mandates/v1"


async def delegate_twice(a2a_harness, build_message):
    """Return the IDs of the two delegated tasks, and the callee's run count."""
    task_ids = []

    async def relay_message(context, updater):
        for _ in range(2):
            delegation = await hopseal.caller().delegate(a2a_harness.url("booking"), build_message(context))
            task_ids.append(delegation.task_id)
        await updater.complete()

    await a2a_harness.serve_agent("travel", relay_message)
    callee_executor = await a2a_harness.serve_agent("booking", complete_task)
    await (await a2a_harness.send("travel")).result()
    return task_ids, callee_executor.runs


@pytest.mark.parametrize("transform", [lambda message: message, copy.deepcopy], ids=["original", "copy"])
async def test_a_forwarded_message_starts_a_task_each_time(a2a_harness, transform):
    task_ids, run_count = await delegate_twice(a2a_harness, lambda context: transform(context.message))
    assert len(set(task_ids)) == 2
    assert run_count == 2


@pytest.mark.parametrize("is_edited_copy", [False, True], ids=["new message", "edited copy of the inbound message"])
async def test_an_explicit_message_id_is_an_idempotency_key(a2a_harness, is_edited_copy):
    def build_message(context):
        message = copy.deepcopy(context.message) if is_edited_copy else Message(parts=[Part(text="Go")])
        message.message_id = "order-1"
        return message

    (first_id, second_id), run_count = await delegate_twice(a2a_harness, build_message)
    assert first_id == second_id
    assert run_count == 1


async def test_a_forwarded_message_drops_references_to_the_forwarders_tasks(a2a_harness):
    async def relay_message(context, updater):
        result = await hopseal.caller().delegate(a2a_harness.url("booking"), context.message)
        await updater.complete(build_agent_message(updater, result.text))

    await a2a_harness.serve_agent("travel", relay_message)
    await a2a_harness.serve_agent("booking", complete_task)
    earlier_delegation = await (await a2a_harness.send("travel")).result()
    message = Message(parts=[Part(text="Again")], reference_task_ids=[earlier_delegation.task_id])
    assert (await (await a2a_harness.send("travel", message)).result()).text == "Done"


async def test_a_message_of_another_task_gets_a_new_id_outside_an_executor(a2a_harness):
    callee_executor = await a2a_harness.serve_agent("booking", complete_task)
    message = Message(message_id="inbound", task_id="own-task", context_id="own-context", parts=[Part(text="Go")])
    for _ in range(2):
        await (await a2a_harness.send("booking", message)).result()
    assert callee_executor.runs == 2
    assert message.message_id == "inbound"


@unsigned_booking_config
async def test_required_extensions_are_requested_for_every_operation(a2a_harness):
    agent_card = build_card()
    agent_card.capabilities.extensions.add(uri=EXTENSION, required=True)
    await a2a_harness.serve_unguarded_agent(
        "booking", request_input, agent_card=agent_card, validate_required_extensions=True
    )
    chain = await a2a_harness.start_chain("booking")
    with pytest.raises(hopseal.DelegationFailed, match="ExtensionSupportRequired"):
        await chain.send(a2a_harness.url("booking"), "Go")
    await chain.send(a2a_harness.url("booking"), Message(parts=[Part(text="Go")], extensions=[EXTENSION]))
    assert (await chain.tasks[0].result()).text == "Where to?"


async def test_only_well_formed_extension_uris_reach_the_header(a2a_harness):
    requested_extensions = []

    async def record_extensions(context, updater):
        requested_extensions.append(context.call_context.requested_extensions)
        await complete_task(context, updater)

    await a2a_harness.serve_agent("booking", record_extensions)
    extensions = [EXTENSION, "urn:a,urn:b", "urn:a\r\nX-Injected: 1", "é", ""]
    await (await a2a_harness.send("booking", Message(parts=[Part(text="Go")], extensions=extensions))).result()
    assert requested_extensions == [{CONSENT_EXTENSION, EXTENSION}]


async def test_a_deduplicated_follow_up_returns_the_current_input_request(a2a_harness, monkeypatch):
    monkeypatch.setattr(follow_up, "STALE_STATUS_TIMEOUT_SECONDS", 3600)
    callee_executor = await a2a_harness.serve_agent("booking", request_input)
    delegation = await (await a2a_harness.send("booking")).result()
    for _ in range(2):
        await delegation.send(Message(message_id="answer-1", parts=[Part(text="Lisbon")]))
        assert (await delegation.result()).needs_input
    assert callee_executor.runs == 2


@unsigned_booking_config
async def test_a_stale_status_after_a_follow_up_is_not_a_new_input_request(a2a_harness):
    async def write_before_status(context, updater):
        if not context.current_task:
            return await request_input(context, updater)
        await updater.add_artifact([Part(text="Booked")])
        await asyncio.sleep(0.3)
        return await updater.complete()

    async def relay_message(context, updater):
        first = await hopseal.caller().delegate(a2a_harness.url("booking"), "Go")
        second = await hopseal.caller().delegate(a2a_harness.url("booking"), "Lisbon", task=first.task_id)
        await updater.complete(
            build_agent_message(updater, f"{TaskState.Name(second.task.status.state)} {second.text}")
        )

    await a2a_harness.serve_agent("travel", relay_message)
    await a2a_harness.serve_unguarded_agent("booking", write_before_status)
    assert (await (await a2a_harness.send("travel")).result()).text == "TASK_STATE_COMPLETED Booked"
