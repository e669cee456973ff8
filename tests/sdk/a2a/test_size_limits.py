"""Size, depth and value count limits on requests and responses, which keep parsing from blocking an agent."""

import asyncio
import gzip
import json

import httpx
import pytest
from a2a.client.transports.jsonrpc import JsonRpcTransport
from a2a.types import ListTasksRequest, Message, Part
from a2a.utils.errors import InvalidParamsError
from sqlmodel import select
from starlette.responses import Response

import hopseal
from hopseal.a2a.client import response_limits
from hopseal_broker.store.models import RevokedHop
from tests.sdk.a2a.support import (
    create_stub_proxy,
)
from tests.support.a2a_harness import (
    BINDINGS,
    build_agent_message,
    build_card,
    complete_task,
    full_mesh_config,
    request_input,
)

pytestmark = full_mesh_config


def build_nested_json(depth):
    return '{"a":' * depth + "1" + "}" * depth


def build_json_with_values(count):
    return json.dumps({"a": [0] * count})


@pytest.mark.parametrize(
    ("metadata", "status", "expected_message"),
    [
        (build_nested_json(30), 200, "COMPLETED"),
        (build_nested_json(31), 400, "nested more than 32 deep"),
        (build_nested_json(30_000), 400, "nested more than 32 deep"),
        (build_nested_json(300_000), 400, "nested more than 32 deep"),
        (build_json_with_values(99_992), 200, "COMPLETED"),
        (build_json_with_values(99_993), 400, "more than 100000 values"),
        (json.dumps({"a": "[{," * 100_000}), 200, "COMPLETED"),
    ],
    ids=["deepest", "deeper", "parsed", "past the parser", "most", "more", "brackets in text"],
)
async def test_a_request_over_a_limit_is_not_executed(a2a_harness, metadata, status, expected_message):
    scripted_executor = await a2a_harness.serve_agent("travel", complete_task)
    url = a2a_harness.url("travel")
    message = f'{{"messageId": "1", "role": "ROLE_USER", "parts": [{{"text": "Go"}}], "metadata": {metadata}}}'
    headers = {"A2A-Version": "1.0", "Content-Type": "application/json"}
    async with httpx.AsyncClient(
        auth=(await a2a_harness.start_chain("travel")).auth(url), headers=headers, timeout=60
    ) as http:
        response = await http.post(f"{url}/message:send", content=f'{{"message": {message}}}')
    assert response.status_code == status
    assert expected_message in response.text
    assert scripted_executor.runs == (status == 200)


@pytest.mark.parametrize("binding", BINDINGS)
async def test_a_message_at_the_depth_limit_succeeds_and_a_deeper_one_is_rejected_with_the_reason(a2a_harness, binding):
    def build_message(depth):
        return Message(parts=[Part(text="Go")], metadata=json.loads(build_nested_json(depth)))

    await a2a_harness.serve_agent(
        "travel", complete_task, agent_card=build_card(interface=(a2a_harness.url("travel"), binding))
    )
    assert (await (await a2a_harness.send("travel", build_message(29))).result()).text == "Done"
    with pytest.raises(hopseal.DelegationFailed, match=r"rejected the call.*nested more than 32 deep"):
        await a2a_harness.send("travel", build_message(31))


@pytest.mark.parametrize(
    ("body", "status", "headers", "expected_message"),
    [
        (f'{{"error": {build_nested_json(30_000)}}}', 200, {}, "nested more than 64 deep"),
        (build_nested_json(65), 500, {}, "nested more than 64 deep"),
        (build_nested_json(65).encode("utf-16"), 200, {}, "not JSON in UTF-8"),
        (f"data: {build_nested_json(65)}\n\n", 200, {"Content-Type": "text/event-stream"}, "nested more than 64 deep"),
        (build_json_with_values(400_000), 200, {}, "more than 400000 values"),
        (" " * 2_000_001, 200, {}, "larger than 2000000 bytes"),
        (gzip.compress(b"{}"), 200, {"Content-Encoding": "gzip"}, "is compressed"),
    ],
    ids=["deep", "deep error", "UTF-16", "event", "values", "bytes", "gzip"],
)
async def test_a_response_over_a_limit_fails_the_delegation(
    a2a_harness, monkeypatch, body, status, headers, expected_message
):
    monkeypatch.setattr(response_limits, "MAX_BYTES", 2_000_000)
    replaceable_app = (await a2a_harness.serve_agent("travel", complete_task)).slot
    replaceable_app.app = create_stub_proxy(replaceable_app.app, Response(body, status, headers))
    with pytest.raises(hopseal.DelegationFailed, match=expected_message):
        await a2a_harness.send("travel")


@pytest.mark.parametrize(("depth", "is_parsed"), [(1, True), (30_000, False)])
async def test_a_stream_event_reaches_a2a_sdk_only_if_it_is_within_the_limits(
    a2a_harness, monkeypatch, depth, is_parsed
):
    is_subscribed = asyncio.Event()
    parsed_responses = []

    async def complete_after_subscription(context, updater):
        await updater.start_work()
        await is_subscribed.wait()
        await updater.complete(build_agent_message(updater, "Done"))

    def is_stream(scope):
        is_subscription = (b"accept", b"text/event-stream") in scope["headers"]
        if is_subscription:
            is_subscribed.set()
        return is_subscription

    def record_response(transport, response):
        parsed_responses.append(response)
        return original_check(transport, response)

    original_check = JsonRpcTransport._check_jsonrpc_response
    monkeypatch.setattr(JsonRpcTransport, "_check_jsonrpc_response", record_response)
    replaceable_app = (await a2a_harness.serve_agent("travel", complete_after_subscription)).slot
    event = f': ping\r\n\r\ndata: {{"hint":\r\ndata: {build_nested_json(depth)}}}\r\n\r\n'
    replaceable_app.app = create_stub_proxy(
        replaceable_app.app, Response(event, media_type="text/event-stream"), should_stub=is_stream
    )
    assert (await (await a2a_harness.send("travel")).result()).text == "Done"  # The result comes from polling.
    assert any("hint" in response for response in parsed_responses) == is_parsed


async def test_a_card_request_with_a_body_is_rejected(a2a_harness):
    await a2a_harness.serve_agent("travel", complete_task)
    async with httpx.AsyncClient() as http:
        response = await http.request("GET", f"{a2a_harness.url('travel')}/.well-known/agent-card.json", content="[]")
    assert response.status_code == 413
    assert "larger than 0 bytes" in response.text


async def test_an_oversized_page_token_is_rejected(a2a_harness):
    await a2a_harness.serve_agent("travel", complete_task)
    async with a2a_harness.open_stock_client("travel") as client:
        with pytest.raises(InvalidParamsError, match="at most 1024"):
            await client.list_tasks(ListTasksRequest(page_token="A" * 1025))


async def test_a_rejected_response_to_a_follow_up_revokes_the_tasks_hop(a2a_harness):
    replaceable_app = (await a2a_harness.serve_agent("travel", request_input)).slot
    delegation = await (await a2a_harness.send("travel")).result()
    replaceable_app.app = create_stub_proxy(replaceable_app.app, Response(build_nested_json(65)))
    with pytest.raises(hopseal.DelegationFailed, match="nested"):
        await delegation.send("Lisbon")
    revoked_hop_ids = await a2a_harness.broker.broker.store.read(
        lambda connection: connection.scalars(select(RevokedHop.hop_id)).all()
    )
    assert len(revoked_hop_ids) == 1
