"""A request over a limit gets a specific error, and other clients are unaffected."""

import asyncio
import json

import httpx
import pytest

from hopseal_broker.broker import Broker
from hopseal_broker.http import rate_limits
from hopseal_broker.server import http_protocol
from hopseal_broker.server.app import App
from hopseal_broker.testing.loopback import bind_socket, serve_app
from tests.support.oauth_client import assert_oauth_error, assert_success

HEAD = b"POST /token HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/x-www-form-urlencoded\r\n"


def build_nested_object(depth):
    return {"in": build_nested_object(depth - 1)} if depth > 1 else {}


@pytest.fixture
async def send_raw_request(broker):
    """Sends raw bytes to a broker on the protocol that `hopseal serve` uses."""

    async def send_raw_request(*parts):
        reader, writer = await asyncio.open_connection(*server_socket.getsockname())
        for part in parts:
            writer.write(part)
            await asyncio.sleep(0.01)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readuntil(b"}")
        writer.close()
        return int(head.split()[1]), json.loads(body)["error_description"]

    server_socket = bind_socket()
    async with serve_app(App(Broker(broker.config)), server_socket, http=http_protocol.BoundedProtocol):
        yield send_raw_request


async def test_head_is_read_up_to_its_limit(send_raw_request):
    remaining_bytes = http_protocol.MAX_HEAD_BYTES - len(HEAD + b"X: \r\n\r\n")
    assert (await send_raw_request(HEAD + b"X: " + b"x" * remaining_bytes + b"\r\n\r\n"))[0] == 401
    too_large = (431, "The request's line and headers are over 65536 bytes.")
    assert await send_raw_request(HEAD + b"X: " + b"x" * (remaining_bytes + 1) + b"\r\n\r\n") == too_large
    assert await send_raw_request(HEAD + b"X: ", *[b"x" * 33_000] * 2) == too_large
    assert await send_raw_request(HEAD + b"Transfer-Encoding: chunked\r\n\r\n0\r\nX: ", b"x" * 66_000) == too_large


async def test_body_has_a_limit_of_its_own(send_raw_request):
    def build_form_request(size):
        return HEAD + b"Content-Length: %d\r\n\r\n" % size + b"x" * size

    assert (await send_raw_request(build_form_request(65536)))[0] == 401
    assert await send_raw_request(build_form_request(65537)) == (413, "The body is larger than 65536 bytes.")


@pytest.mark.parametrize("sent", [HEAD, HEAD + b"Content-Length: 9\r\n\r\nx"], ids=["head", "body"])
async def test_stalled_request_times_out(send_raw_request, monkeypatch, sent):
    monkeypatch.setattr(http_protocol, "REQUEST_READ_TIMEOUT_SECONDS", 0.1)
    assert await send_raw_request(sent) == (408, "The request took over 0.1 s to arrive.")


async def test_token_json_depth_is_limited(oauth):
    assert_success(await oauth.start(proof=oauth.build_proof("app", extra=build_nested_object(31))))
    assert_oauth_error(
        await oauth.start(proof=oauth.build_proof("app", extra=build_nested_object(32))),
        "invalid_dpop_proof",
        "more than 32 deep",
    )


@pytest.mark.broker(agent_rate=2)
async def test_agent_over_its_rate_is_rejected_and_another_is_not(oauth):
    hop = assert_success(await oauth.start())["access_token"]
    responses = await asyncio.gather(*(oauth.start() for _ in range(30)))
    error_response = next(response for response in responses if response.status_code != 200)
    assert_oauth_error(error_response, "slow_down", "agent_rate", 429)
    assert error_response.headers["Retry-After"] == "1"
    assert_success(await oauth.exchange("travel", hop, "booking"))


async def test_write_backlog_is_isolated_per_agent(oauth, broker, monkeypatch):
    monkeypatch.setattr(rate_limits, "MAX_WAITING_WRITES", 2)
    hop, write_limiter = (
        assert_success(await oauth.start())["access_token"],
        broker.broker.limits.get_write_limiter("app"),
    )
    for _ in range(rate_limits.MAX_CONCURRENT_WRITES):
        await write_limiter.__aenter__()
    backlog = [asyncio.create_task(oauth.start()) for _ in range(3)]
    assert_oauth_error(await next(asyncio.as_completed(backlog)), "slow_down", "requests waiting", 429)
    assert_success(await oauth.exchange("travel", hop, "booking"))
    await write_limiter.__aexit__()
    assert sorted(response.status_code for response in await asyncio.gather(*backlog)) == [200, 200, 429]


@pytest.mark.broker(address_rate=1)
async def test_address_rate_limit_does_not_affect_authenticated_clients(oauth, broker, alice):
    async with httpx.AsyncClient(base_url=broker.issuer, headers={"Accept": "application/json"}) as anonymous_client:
        for send_request in (lambda: anonymous_client.post("/token"), lambda: anonymous_client.get("/inbox")):
            responses = await asyncio.gather(*(send_request() for _ in range(30)))
            error_response = next(response for response in responses if response.status_code == 429)
            assert_oauth_error(error_response, "slow_down", "unauthenticated", 429)
            assert error_response.headers["Retry-After"] == "1"
        assert (await anonymous_client.get("/inbox", headers={"X-Forwarded-For": "192.0.2.1"})).status_code == 200
    assert "secrets" not in assert_success(await oauth.redeem(await oauth.get_approval_token(alice)))


def test_addresses_are_counted_by_network_in_bounded_memory():
    limits = rate_limits.RequestLimits()
    for host in range(9):
        limits.check_address_rate(f"2001:db8::{host}", per_second=1)
    with pytest.raises(Exception, match="unauthenticated"):
        for host in range(9):
            limits.check_address_rate(f"2001:db8::f:{host}", per_second=1)
    for host in range(rate_limits.MAX_SOURCES + 5):
        limits.check_address_rate(f"2001:db8:1:{host:x}::", per_second=1)
    assert len(limits._addresses._full_at) == rate_limits.MAX_SOURCES


@pytest.mark.broker(agent_rate=2)
async def test_replays_do_not_count_against_the_agent_rate(oauth):
    assertion = oauth.build_assertion("app")
    statuses = [(await oauth.start(client_assertion=assertion)).status_code for _ in range(12)]
    assert statuses == [200] + [401] * 11
    assert_success(await oauth.start())


async def test_agents_long_polls_are_capped(oauth, monkeypatch):
    monkeypatch.setattr(rate_limits, "MAX_LONG_POLLS", 1)
    approval = await oauth.create_approval()
    polls = [asyncio.create_task(oauth.poll(approval, wait=30)) for _ in range(2)]
    assert_oauth_error(await next(asyncio.as_completed(polls)), "slow_down", "long polls", 429)
    await oauth.read_feed("travel", wait=1)
    assert_success(await oauth.revoke("payments", approval["auth_req_id"]))
    await asyncio.gather(*polls)
