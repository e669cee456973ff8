"""Artifact signatures, with a proxy that tampers with the artifacts."""

import pytest
from a2a.types import Artifact, Part, Task

import hopseal
from hopseal.wire import jose
from hopseal.wire.constants import CONSENT_EXTENSION
from tests.sdk.a2a.support import (
    create_task_tampering_proxy,
    delegate_to_booking,
    get_first_artifact_parts,
    unsigned_booking_config,
)
from tests.support.a2a_harness import BINDINGS, build_agent_message, build_card, full_mesh_config, wait_for_notices

pytestmark = full_mesh_config


async def write_report(context, updater):
    for index, text in enumerate(("one", "two", "three")):
        await updater.add_artifact([Part(text=text)], artifact_id="report", append=index > 0)
    await updater.complete(build_agent_message(updater, "Written"))


EDITS_BY_RESULT_TEXT = {
    "one2three": lambda task: get_first_artifact_parts(task)[1].update(text="2"),
    "onetwo": lambda task: get_first_artifact_parts(task).pop(),
    "threetwoone": lambda task: get_first_artifact_parts(task).reverse(),
    "Written": lambda task: task.pop("artifacts"),
}


@unsigned_booking_config
async def test_tampering_with_an_unsigned_agents_artifacts_is_not_detected(a2a_harness):
    scripted_executor = await a2a_harness.serve_agent("booking", write_report)
    original_app = scripted_executor.slot.app
    for text, edit_task in EDITS_BY_RESULT_TEXT.items():
        scripted_executor.slot.app = create_task_tampering_proxy(original_app, edit_task)
        assert (await delegate_to_booking(a2a_harness)).text == text


async def test_a_modified_missing_or_reordered_chunk_is_rejected(a2a_harness):
    scripted_executor = await a2a_harness.serve_agent("booking", write_report)
    original_app = scripted_executor.slot.app
    for edit_task in EDITS_BY_RESULT_TEXT.values():
        scripted_executor.slot.app = create_task_tampering_proxy(original_app, edit_task)
        delegation = await a2a_harness.send("booking")
        with pytest.raises(hopseal.DelegationFailed, match="other artifacts"):
            await delegation.result()
        assert not delegation.task.artifacts


async def test_only_the_callees_signature_for_this_task_and_chain_verifies(a2a_harness, broker):
    def create_signature_editor(signer="booking", typ="artifacts+jwt", **claims):
        def edit_task(task):
            extension_data = task["metadata"][CONSENT_EXTENSION]
            original_claims = jose.parse_unverified_claims(extension_data["seal"])
            extension_data["seal"] = broker.keys[signer].sign(original_claims | claims, typ=typ)

        return edit_task

    scripted_executor = await a2a_harness.serve_agent("booking", write_report)
    original_app = scripted_executor.slot.app
    for edit_task, expected_message in (
        (lambda task: task.pop("metadata"), "no signature"),
        (lambda task: task.update(metadata={CONSENT_EXTENSION: [7]}), "no signature"),
        (create_signature_editor(task_id="other"), "another task"),
        (create_signature_editor(txn="other"), "another chain"),
        (create_signature_editor("mallory"), "does not match the key"),
        (create_signature_editor(typ="JWT"), "does not have typ"),
    ):
        scripted_executor.slot.app = create_task_tampering_proxy(original_app, edit_task)
        with pytest.raises(hopseal.DelegationFailed, match=expected_message):
            await delegate_to_booking(a2a_harness)


@pytest.mark.parametrize("binding", BINDINGS)
async def test_the_signature_covers_every_execution_and_does_not_modify_the_status_message(a2a_harness, binding):
    async def write_report_in_two_executions(context, updater):
        if context.current_task:
            part = Part(raw=b"\xff", metadata={"size": 1e21, "note": "é"})
            await updater.add_artifact([Part(text="two"), part], artifact_id="report", append=True)
            return await updater.complete(build_agent_message(updater, "Written"))
        draft = Artifact(artifact_id="report", parts=[Part(text="one")])
        await updater.event_queue.enqueue_event(Task(artifacts=[draft]))
        return await updater.requires_input()

    await a2a_harness.serve_agent(
        "booking",
        write_report_in_two_executions,
        agent_card=build_card(interface=(a2a_harness.url("booking"), binding)),
    )
    delegation = await delegate_to_booking(a2a_harness)
    await delegation.send("Go on")
    assert (await delegation.result()).text == "onetwo"
    assert not delegation.task.status.message.metadata


async def test_an_invalid_artifact_signature_does_not_hide_a_receipt(a2a_harness, alice):
    await a2a_harness.serve_agent("booking", a2a_harness.relay("payments"))
    scripted_executor = await a2a_harness.serve_agent("payments", a2a_harness.pay)
    added_artifacts = [{"artifactId": "bill", "parts": [{"text": "Pay again"}]}]
    scripted_executor.slot.app = create_task_tampering_proxy(
        scripted_executor.slot.app, lambda delegation: delegation.update(artifacts=added_artifacts)
    )
    delegation = await a2a_harness.send("booking")
    (notice,) = await wait_for_notices(delegation)
    await alice.approve(notice.url)
    with pytest.raises(hopseal.DelegationFailed, match="FAILED"):
        await delegation.result()
    assert list(delegation.receipts) == a2a_harness.charges != []
