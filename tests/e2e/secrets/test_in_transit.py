"""Secrets reach only the requesting agent, and never an intermediary, the log or the database in plaintext."""

import base64
import logging
import re
from urllib.parse import parse_qsl

import httpx

import hopseal
from tests.support.a2a_harness import build_agent_message
from tests.support.signing import decode_claims


def append_jwt_payloads(data):
    return data + b"".join(base64.urlsafe_b64decode(part + b"==") for part in re.findall(rb"\.(eyJ[\w-]+)\.", data))


async def test_intermediaries_receive_no_secret(
    a2a_harness, broker, alice, calendar, connect, tmp_path, caplog, monkeypatch
):
    async def execute(context, task):
        inputs = await hopseal.caller().private_input(passport="Passport number")
        token = await hopseal.caller().account("calendar", "read")
        revealed.extend([inputs["passport"].reveal(), token.reveal()])
        await task.complete(build_agent_message(task, f"Booked with {inputs} and {token}"))

    revealed = []
    received = {name: bytearray() for name in ("app", "travel", "booking", "payments")}
    caplog.set_level(logging.DEBUG)
    executors = await a2a_harness.serve_chain(execute)
    for name, scripted_executor in zip(("travel", "booking", "payments"), executors, strict=True):
        scripted_executor.slot.app = record_requests(scripted_executor.slot.app, received[name])
    record_responses(monkeypatch, received)

    task = await a2a_harness.send("travel")
    await alice.approve(await alice.wait_for_next_request(), passport="X1234567-PASSPORT")
    await connect(alice, url := await alice.wait_for_next_request())
    await alice.approve(url)
    assert "<Secret>" in (await task.result()).text

    assert revealed == ["X1234567-PASSPORT", calendar.issued[-2]]
    assert all(secret.encode() in received["payments"] for secret in revealed)
    assert calendar.issued[-1].encode() not in received["payments"]
    data_by_location = {name: append_jwt_payloads(bytes(received[name])) for name in ("app", "travel", "booking")}
    assert all(b"private_input" in data for data in data_by_location.values())  # They did see the receipts.
    data_by_location |= {
        "log": caplog.text.encode(),
        **{path.name: path.read_bytes() for path in tmp_path.glob("hopseal.db*")},
    }
    secrets = [revealed[0], *calendar.issued, "client-secret"]
    assert [name for name, data in data_by_location.items() for secret in secrets if secret.encode() in data] == []


def record_requests(app, received):
    """Wraps `app` to append each request's scope and body to `received`."""

    async def handle_request(scope, receive, send):
        async def receive_and_record():
            received.extend((message := await receive()).get("body", b""))
            return message

        received.extend(repr(scope).encode())
        await app(scope, receive_and_record, send)

    return handle_request


def record_responses(monkeypatch, received):
    """Appends each response to `received`, under the `client_id` in the request's form or hop."""
    original_handler = httpx.AsyncHTTPTransport.handle_async_request

    class RecordingStream(httpx.AsyncByteStream):
        def __init__(self, stream, names):
            self._stream, self._names, self.aclose = stream, names, stream.aclose

        async def __aiter__(self):
            async for chunk in self._stream:
                for name in self._names:
                    received[name].extend(chunk)
                yield chunk

    async def send_and_record(transport, request):
        hop = request.headers.get("Authorization", "").removeprefix("DPoP ")
        sender = (
            decode_claims(hop)["client_id"]
            if hop.count(".") == 2
            else dict(parse_qsl(request.content.decode())).get("client_id")
        )
        # Cards, metadata and keys are fetched without a name, so they count for everyone.
        is_public = "well-known" in request.url.path or "jwks" in request.url.path
        names = [name for name in received if is_public or name == sender]
        response = await original_handler(transport, request)
        for name in names:
            received[name].extend(repr(response.headers.raw).encode())
        response.stream = RecordingStream(response.stream, names)
        return response

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", send_and_record)
