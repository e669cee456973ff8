"""Redirects, the broker's error responses, and the revocation feed's retries."""

import asyncio
import email.utils
import time
from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, RedirectResponse

import hopseal
from hopseal.client import broker_client, revocation_feed
from hopseal_broker.testing import LocalBroker
from hopseal_broker.testing.loopback import bind_socket, serve_app
from tests.support.a2a_harness import A2AHarness, full_mesh_config
from tests.support.polling import wait_until

pytestmark = full_mesh_config


@pytest.fixture
def recorded_sleeps(monkeypatch):
    """Records the delays of the SDK's client, and skips them."""
    delays = []

    async def record_sleep(delay):
        delays.append(delay)
        await asyncio.sleep(0.001)

    for module in ("hopseal.client.broker_client", "hopseal.client.revocation_feed"):
        monkeypatch.setattr(f"{module}.asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": record_sleep}))
    return delays


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_redirect_within_the_callees_url_is_signed_again(a2a_harness, broker, method):
    app = FastAPI()

    @app.api_route("/rooms/", methods=[method])
    async def list_rooms(request: Request):
        return [hopseal.caller().principal, (await request.body()).decode()]

    await broker.host("booking", hopseal.Middleware(app, broker.agent("booking")))
    auth = (await a2a_harness.start_chain("booking")).auth(a2a_harness.url("booking"))
    async with httpx.AsyncClient(auth=auth, follow_redirects=True) as http:
        response = await http.request(method, f"{a2a_harness.url('booking')}/rooms", content="two nights")
    assert (response.status_code, response.json()) == (200, ["corp|alice", "two nights"])


@pytest.mark.parametrize("accepts", ["dpop", "bearer"])
async def test_no_credential_follows_a_redirect_out_of_the_callees_url(tmp_path, settings, provider, accepts):
    credentials = {}

    async def redirect_out(scope, receive, send):
        if scope["type"] == "http":
            credentials[scope["path"]] = {b"authorization", b"dpop"} & dict(scope["headers"]).keys()
            response = RedirectResponse("/other") if scope["path"] == "/callee" else JSONResponse({}, 401)
            await response(scope, receive, send)

    listener = bind_socket()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/callee"
    settings["agents"]["payments"] = {"url": url, "accepts": accepts}
    async with LocalBroker(tmp_path, **settings) as broker, serve_app(redirect_out, listener):
        auth = (await A2AHarness(broker, provider).start_chain("payments")).auth(url)
        async with httpx.AsyncClient(auth=auth, follow_redirects=True) as http:
            assert (await http.get(url)).status_code == 401
    assert b"authorization" in credentials["/callee"]
    assert credentials["/other"] == set()


@pytest.fixture
async def overloaded_broker():
    """Responds to every request except discovery with `response`."""
    listener = bind_socket()
    issuer = f"http://127.0.0.1:{listener.getsockname()[1]}"
    server = SimpleNamespace(request_count=0, response=None)

    async def respond(scope, receive, send):
        if scope["type"] == "http":
            server.request_count += scope["method"] == "POST"
            metadata = JSONResponse({"issuer": issuer, "token_endpoint": f"{issuer}/token"})
            await (server.response if scope["method"] == "POST" else metadata)(scope, receive, send)

    server.agent = hopseal.Agent(issuer=issuer, agent_id="app", key=hopseal.PrivateKey.generate())
    async with serve_app(respond, listener):
        yield server
        await server.agent.aclose()


@pytest.mark.parametrize(("status", "code"), [(429, "slow_down"), (503, "temporarily_unavailable")])
async def test_error_description_is_reported_and_retry_after_is_honoured(
    overloaded_broker, recorded_sleeps, status, code
):
    body = {"error": code, "error_description": "The real cause.\n"}
    overloaded_broker.response = JSONResponse(body, status, {"Retry-After": "3"})
    with pytest.raises(hopseal.BrokerUnavailable, match=rf"answered {status} '{code}': 'The real cause.\\n'$"):
        await hopseal.Chain.alone(overloaded_broker.agent, "https://travel.test")
    assert recorded_sleeps == [3, 3, 3]


@pytest.mark.parametrize("is_date", [False, True])
async def test_a_long_retry_after_is_left_to_the_caller(overloaded_broker, is_date):
    retry_after = email.utils.formatdate(time.time() + 600, usegmt=True) if is_date else "600"
    overloaded_broker.response = JSONResponse({}, 429, {"Retry-After": retry_after})
    with pytest.raises(hopseal.BrokerUnavailable, match="rate limit of any proxy") as failure:
        await hopseal.Chain.alone(overloaded_broker.agent, "https://travel.test")
    assert (overloaded_broker.request_count, failure.value.retry_after) == (1, pytest.approx(600, abs=60))


async def test_oversized_response_is_rejected_and_a_chain_start_is_not_retried(overloaded_broker, monkeypatch):
    monkeypatch.setattr(broker_client, "MAX_RESPONSE_BYTES", 1000)
    overloaded_broker.response = JSONResponse({"padding": "x" * 1000})
    with pytest.raises(hopseal.BrokerUnavailable, match="more than 1000 bytes"):
        await hopseal.Chain.alone(overloaded_broker.agent, "https://travel.test")
    assert overloaded_broker.request_count == 1


async def test_an_agent_with_a_wrong_key_polls_the_feed_with_backoff_and_jitter(broker, recorded_sleeps):
    def list_backoffs():
        return [delay for delay in recorded_sleeps if delay != 0.5]  # The stream sweep sleeps 0.5 s.

    async def has_retried():
        return len(list_backoffs()) >= 12

    agent = hopseal.Agent(issuer=broker.issuer, agent_id="travel", key=hopseal.PrivateKey.generate())
    await agent._broker.feed.start()
    await wait_until(has_retried)
    await agent.aclose()
    first, *_ = backoffs = list_backoffs()
    assert first <= 0.4
    assert all(15 <= delay <= 30 for delay in backoffs[8:])
    assert len(set(backoffs)) == len(backoffs)


async def test_a_failing_callback_or_loop_does_not_stop_the_expiry_of_other_streams(caplog, recorded_sleeps):
    polls, notified_hop_ids = [], []

    async def fail_first_poll(position, wait_seconds):
        polls.append(position)
        if len(polls) == 1:
            raise RuntimeError("the poll broke")
        return {"revoked": [], "keys": "", "cursor": "start", "more": False}

    async def has_notified_both():
        return len(notified_hop_ids) == 2 and len(polls) > 1

    def watch_expired_stream(hop_id):
        def record_and_raise():
            notified_hop_ids.append(hop_id)
            raise RuntimeError("the callback broke")

        hop = SimpleNamespace(id=hop_id, chain_id="chain", issued_at=0, expires_at=1, chain_expires_at=1)
        revocations.watch(hop, None, record_and_raise, is_stream=True)

    revocations = revocation_feed.RevocationFeed(fail_first_poll, lambda: None)
    watch_expired_stream("first")
    watch_expired_stream("second")
    await revocations.start()
    await wait_until(has_notified_both)
    await revocations.stop()
    assert "the poll broke" in caplog.text
    assert "the callback broke" in caplog.text
