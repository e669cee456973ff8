"""Delegating to an agent that has the middleware and a signed card, but no Executor wrapper."""

import json

import pytest
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import Part, TaskState
from starlette.responses import PlainTextResponse

import hopseal
from examples import existing_server
from hopseal.wire import jose
from hopseal.wire.response_signatures import REQUEST_HEADER, SIGNATURE_HEADER
from tests.sdk.a2a.support import (
    delegate_to_booking,
    find_completed_task,
)
from tests.support.a2a_harness import ScriptedExecutor, ensure_task, full_mesh_config

pytestmark = full_mesh_config

ADOPTION_STEPS = [existing_server.with_middleware, existing_server.with_wrapper, existing_server.with_plugin]
REQUEST_KEY = REQUEST_HEADER.lower().encode()
SIGNATURE_KEY = SIGNATURE_HEADER.lower().encode()


async def write_total(context, updater):
    await ensure_task(context, updater)
    await updater.add_artifact([Part(text="412.50 EUR")])
    await updater.complete()


def create_proxy(app, edit_task=None, edit_headers=None):
    """Edit each completed task or each response's headers, and forward all other bytes unchanged."""

    async def forward_request(scope, receive, send):
        start_message = {}

        async def forward_message(message):
            if (b"content-type", b"application/json") in message.get("headers", ()):
                return start_message.update(message)
            if not start_message:
                return await send(message)
            body = message["body"]
            headers = dict(start_message["headers"])
            document = json.loads(body)
            task = find_completed_task(document)
            if edit_task and task:
                edit_task(task)
                body = json.dumps(document).encode()
            if edit_headers:
                edit_headers(headers)
            await send({**start_message, "headers": list((headers | {b"content-length": b"%d" % len(body)}).items())})
            return await send({**message, "body": body})

        await app(scope, receive, forward_message)

    return forward_request


async def serve_adoption_step(broker, create_app, **edits):
    await broker.host(
        "booking", create_proxy(create_app(broker.agent("booking"), ScriptedExecutor(write_total)), **edits)
    )


@pytest.mark.parametrize("create_app", ADOPTION_STEPS)
async def test_each_adoption_step_can_be_delegated_to(a2a_harness, broker, create_app):
    await serve_adoption_step(broker, create_app)
    assert (await delegate_to_booking(a2a_harness)).text == "412.50 EUR"


async def test_a_modified_artifact_is_rejected(a2a_harness, broker):
    await serve_adoption_step(
        broker,
        ADOPTION_STEPS[0],
        edit_task=lambda delegation: delegation["artifacts"][0]["parts"][0].update(text="1 EUR"),
    )
    delegation = await a2a_harness.send("booking")
    with pytest.raises(hopseal.DelegationFailed, match="claim digest that does not match"):
        await delegation.result()
    assert not delegation.task.artifacts


@pytest.mark.parametrize(
    ("signer", "typ", "claims", "expected_message"),
    [
        ("mallory", "response+jwt", {}, "does not match the key"),
        ("booking", "artifacts+jwt", {}, "does not have typ"),
        ("booking", "response+jwt", {"hop": "other"}, "claim hop that does not match"),
    ],
)
async def test_only_the_callees_signature_for_this_hop_verifies(
    a2a_harness, broker, signer, typ, claims, expected_message
):
    def replace_signature(headers):
        if SIGNATURE_KEY in headers:
            original_claims = jose.parse_unverified_claims(headers[SIGNATURE_KEY].decode())
            headers[SIGNATURE_KEY] = broker.keys[signer].sign(original_claims | claims, typ=typ).encode()

    await serve_adoption_step(broker, ADOPTION_STEPS[0], edit_headers=replace_signature)
    with pytest.raises(hopseal.DelegationFailed, match=expected_message):
        await delegate_to_booking(a2a_harness)


async def test_a_response_without_a_signature_is_rejected(a2a_harness, broker):
    await serve_adoption_step(broker, ADOPTION_STEPS[0], edit_headers=lambda headers: headers.pop(SIGNATURE_KEY, None))
    with pytest.raises(hopseal.DelegationFailed, match="no signature on its artifacts or its response"):
        await delegate_to_booking(a2a_harness)


@pytest.mark.parametrize("create_app", ADOPTION_STEPS[1:])
async def test_a_proxy_cannot_remove_an_artifact_signature(a2a_harness, broker, create_app):
    await serve_adoption_step(broker, create_app, edit_task=lambda task: task.pop("metadata"))
    with pytest.raises(hopseal.DelegationFailed, match="no signature"):
        await delegate_to_booking(a2a_harness)


@pytest.mark.parametrize("create_app", ADOPTION_STEPS[1:])
async def test_an_artifact_signature_that_the_task_store_drops_is_not_replaced(
    a2a_harness, broker, monkeypatch, create_app
):
    class DroppingStore(InMemoryTaskStore):
        async def save(self, task, context):
            if task.status.state == TaskState.TASK_STATE_COMPLETED:
                task.ClearField("metadata")
            await super().save(task, context)

    monkeypatch.setattr(existing_server, "InMemoryTaskStore", DroppingStore)
    await serve_adoption_step(broker, create_app)
    with pytest.raises(hopseal.DelegationFailed, match="no signature on its artifacts or its response"):
        await delegate_to_booking(a2a_harness)


async def test_a_failed_request_for_the_signature_is_retried(a2a_harness, broker):
    app = ADOPTION_STEPS[0](broker.agent("booking"), ScriptedExecutor(write_total))
    failures = [PlainTextResponse("Bad gateway", 502)]

    async def fail_once(scope, receive, send):
        is_failing = failures and REQUEST_KEY in dict(scope.get("headers", ()))
        await (failures.pop() if is_failing else app)(scope, receive, send)

    await broker.host("booking", fail_once)
    assert (await delegate_to_booking(a2a_harness)).text == "412.50 EUR"
    assert failures == []
