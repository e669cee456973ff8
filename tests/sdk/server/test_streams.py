"""Quotas, backlog limits, revocation and padding of event streams."""

import asyncio
import contextlib
import time

import httpx
import pytest
from a2a.types import SubscribeToTaskRequest
from a2a.utils.errors import UnsupportedOperationError

import hopseal
from hopseal.server import stream_padding, streaming
from hopseal.wire.dpop import make_proof
from tests.support.a2a_harness import full_mesh_config, request_input, send_and_get_task
from tests.support.polling import wait_until

pytestmark = full_mesh_config


async def subscribe(stack, client, task_id):
    events = await stack.enter_async_context(contextlib.aclosing(client.subscribe(SubscribeToTaskRequest(id=task_id))))
    return await anext(events)


@pytest.mark.parametrize("is_guarded", [False, True])
async def test_each_caller_has_a_quota_of_streams(a2a_harness, is_guarded):
    if is_guarded:
        await a2a_harness.serve_agent("travel", request_input, max_streams=2)
    else:
        await a2a_harness.serve_unguarded_agent("travel", request_input)
    async with contextlib.AsyncExitStack() as stack:
        clients = {}
        task_ids = {}
        for user in ("alice", "bob"):
            sender = await stack.enter_async_context(a2a_harness.open_stock_client("travel", user=user))
            task_ids[user] = (await send_and_get_task(sender)).id
            clients[user] = await stack.enter_async_context(
                a2a_harness.open_stock_client("travel", user=user, streaming=True)
            )
        async with contextlib.AsyncExitStack() as stream_stack:
            for user in ("alice", "alice", "bob"):
                await subscribe(stream_stack, clients[user], task_ids[user])
            with (
                pytest.raises(UnsupportedOperationError, match="2 streams") if is_guarded else contextlib.nullcontext()
            ):
                await subscribe(stream_stack, clients["alice"], task_ids["alice"])

        async def can_subscribe():
            with contextlib.suppress(UnsupportedOperationError):
                return await subscribe(stack, clients["alice"], task_ids["alice"])

        await wait_until(can_subscribe)


@pytest.mark.parametrize(("max_backlog_bytes", "is_terminated"), [(2**40, False), (streaming.MAX_BACKLOG_BYTES, True)])
async def test_a_stalled_readers_stream_is_terminated(
    a2a_harness, broker, monkeypatch, max_backlog_bytes, is_terminated
):
    async def send_large_stream(scope, receive, send):
        if scope["type"] == "http":
            await send(
                {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}
            )
            try:
                for _ in range(64):
                    await send({"type": "http.response.body", "body": bytes(2**20), "more_body": True})
                    await asyncio.sleep(0)
                    sent_chunks.append(1)
            finally:
                has_app_finished.set()

    sent_chunks = []
    has_app_finished = asyncio.Event()
    url = a2a_harness.url("travel")
    monkeypatch.setattr(streaming, "MAX_BACKLOG_BYTES", max_backlog_bytes)
    await broker.host("travel", hopseal.Middleware(send_large_stream, broker.agent("travel")))
    token = await (await a2a_harness.start_chain("travel")).auth(url).token()
    headers = {"Authorization": f"DPoP {token}", "DPoP": make_proof(broker.keys["app"], "GET", url, token=token)}
    async with httpx.AsyncClient() as http, http.stream("GET", url, headers=headers):
        await has_app_finished.wait()
    assert (len(sent_chunks) < 32) == is_terminated


async def start_request(a2a_harness, app, *extra_headers):
    """Call the middleware as an ASGI server would, with a reader that stalls at the event `data: blocks`."""
    # Before the hop is issued, because a proof that may predate the agent's state gets a nonce challenge.
    middleware = hopseal.Middleware(app, a2a_harness.broker.agent("travel"))
    chain = await a2a_harness.start_chain("travel")
    url = a2a_harness.url("travel")
    sent_messages = []
    token = await chain.auth(url).token()
    proof = make_proof(a2a_harness.broker.keys["app"], "GET", url, token=token)
    headers = [(b"authorization", f"DPoP {token}".encode()), (b"dpop", proof.encode()), *extra_headers]

    async def send(message):
        sent_messages.append(message)
        if message.get("body") == b"data: blocks\n\n":
            await asyncio.Event().wait()

    scope = {"type": "http", "method": "GET", "path": "/", "headers": headers}
    return chain, asyncio.create_task(middleware(scope, asyncio.Event().wait, send)), sent_messages


EVENT_STREAM_START = {
    "type": "http.response.start",
    "status": 200,
    "headers": [(b"content-type", b"text/event-stream")],
}


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize("termination_reason", ["revocation", "expiry"])
async def test_a_slow_readers_stream_ends_with_its_chain_after_the_app_has_returned(
    a2a_harness, advance_clock, monkeypatch, termination_reason, is_finished
):
    async def app(scope, receive, send):
        await send(EVENT_STREAM_START)
        await send({"type": "http.response.body", "body": b"data: blocks\n\n", "more_body": True})
        await send({"type": "http.response.body", "body": b"data: queued\n\n", "more_body": not is_finished})
        has_returned.set()

    has_returned = asyncio.Event()
    monkeypatch.setattr(streaming, "FLUSH_TIMEOUT_SECONDS", 10**6)
    chain, request, sent_messages = await start_request(a2a_harness, app)
    await has_returned.wait()
    if termination_reason == "revocation":
        await chain.end()
    else:
        advance_clock(chain.expires_at - time.time() + 1)
    await asyncio.wait_for(request, 30)
    assert [message["body"] for message in sent_messages[1:]] == [b"data: blocks\n\n"]


@pytest.mark.parametrize("is_a2a", [True, False])
async def test_padding_follows_only_a_complete_event_of_an_a2a_stream(a2a_harness, monkeypatch, is_a2a):
    async def app(scope, receive, send):
        await send(EVENT_STREAM_START)
        for chunk in (b"data: fir", b"st\n\n", b": ping\n\n"):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await asyncio.sleep(0.02)

    monkeypatch.setattr(stream_padding, "PADDING_DELAY_SECONDS", 0)
    extra_headers = [(b"a2a-version", b"1.0")] if is_a2a else []
    _, request, sent_messages = await start_request(a2a_harness, app, *extra_headers)
    await request
    padding = stream_padding.PADDING if is_a2a else b""
    assert b"".join(message["body"] for message in sent_messages[1:]) == b"data: first\n\n" + padding + b": ping\n\n"
