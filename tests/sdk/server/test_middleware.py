"""The middleware in front of a plain FastAPI service."""

import asyncio
import secrets
import time

import httpx
import pytest
import time_machine
from authlib.oauth2.rfc9728 import ProtectedResourceMetadata
from fastapi import FastAPI, Request
from joserfc.jwk import ECKey

import hopseal
from hopseal.wire.dpop import make_proof
from hopseal.wire.jose import compute_digest
from hopseal_trip.payments import PRICE
from tests.support.a2a_harness import ReplaceableApp, full_mesh_config
from tests.support.polling import wait_until
from tests.support.sample_config import BOOK, CHARGE
from tests.support.signing import OMIT, decode_claims, decode_header, sign

pytestmark = full_mesh_config


def create_service_app():
    app = FastAPI()

    @app.get("/health")
    async def get_health():
        return "up"

    @app.get("/who")
    @app.get("/svc/who")
    async def get_caller(request: Request):
        caller = hopseal.caller()
        return {"principal": caller.principal, "path": caller.path, "headers": list(request.headers)}

    @app.get("/mail")
    async def require_mail_scope():
        await hopseal.caller().require("mail:send")

    @app.get("/broken")
    async def raise_error():
        raise RuntimeError

    @app.post("/pay")
    async def approve_payment():
        return (await hopseal.caller().approve(PRICE, key="order-1")).amount

    return app


class MiddlewareClient:
    def __init__(self, broker, name, token, http):
        self.broker = broker
        self.name = name
        self.token = token
        self.http = http
        self.base_url = f"http://127.0.0.1:{httpx.URL(broker.url(name)).port}"
        self.key = ECKey.import_key(broker.keys["app"].to_pem())

    def sign_proof(self, *, key=None, header=None, **claims):
        key = key or self.key
        default_claims = {
            "jti": secrets.token_hex(8),
            "htm": "GET",
            "htu": f"{self.base_url}/who",
            "iat": int(time.time()),
        }
        header = {"typ": "dpop+jwt", "jwk": key.as_dict(private=False), **(header or {})}
        return sign(key, header, {**default_claims, "ath": compute_digest(self.token), **claims})

    async def get(self, proof=None, *, path="/who", **headers):
        headers = {
            "Authorization": f"DPoP {self.token}",
            "DPoP": proof or self.sign_proof(htu=self.base_url + path),
            **headers,
        }
        return await self.http.get(self.base_url + path, headers=headers)


@pytest.fixture
async def middleware_client(broker, a2a_harness):
    replaceable_app = ReplaceableApp(
        hopseal.Middleware(create_service_app(), broker.agent("travel"), scopes=[BOOK], public=["/health"])
    )
    await broker.host("travel", replaceable_app)
    async with httpx.AsyncClient() as http:
        chain = await a2a_harness.start_chain("travel")
        token = await chain.auth(broker.url("travel")).token()
        middleware_client = MiddlewareClient(broker, "travel", token, http)
        middleware_client.replaceable_app = replaceable_app
        yield middleware_client


def assert_oauth_error(response, status, code, expected_message):
    assert response.status_code == status
    assert response.json()["error"] == code
    assert expected_message in response.json()["error_description"]
    assert response.headers["WWW-Authenticate"].startswith(f'DPoP error="{code}", ')


async def test_the_app_receives_the_caller_but_not_the_token(middleware_client):
    received = (await middleware_client.get()).json()
    assert received["principal"] == "corp|alice"
    assert received["path"] == ["app", "travel"]
    assert not {"authorization", "dpop"} & set(received["headers"])


async def test_only_the_exact_public_path_skips_authentication(middleware_client):
    assert (await middleware_client.http.get(f"{middleware_client.base_url}/health")).json() == "up"
    for path in ("/who", "/health/", "/health/x", "/healthy", "//health", "/docs", "/missing"):
        response = await middleware_client.http.get(
            middleware_client.base_url + path, headers={"Host": "a.test/health?x="}
        )
        assert response.status_code == 401, path
        assert response.headers["WWW-Authenticate"].startswith(
            'DPoP algs="ES256 PS256 RS256 Ed25519 EdDSA", resource_metadata="'
        )


async def test_a_proof_with_one_invalid_field_is_rejected(middleware_client):
    now = int(time.time())
    for overrides, expected_message in [
        ({"htm": "POST"}, "htm GET"),
        ({"htu": f"{middleware_client.base_url}/mail"}, "must have htu"),
        ({"htu": [f"{middleware_client.base_url}/who"]}, "needs htu"),
        ({"jti": {}}, "needs jti"),
        ({"iat": now - 62}, "check the clocks"),
        ({"iat": now + 40}, "check the clocks"),
        ({"ath": compute_digest("another token")}, "ath"),
        ({"ath": OMIT}, "ath"),
        ({"header": {"typ": "JWT"}}, "typ dpop+jwt"),
        ({"header": {"alg": "none"}}, "is not signed"),
        ({"header": {"jwk": []}}, "is not a JWK"),
        ({"header": {"jwk": middleware_client.key.as_dict(private=True)}}, "private key"),
        ({"header": {"jwk": ECKey.generate_key().as_dict(private=False)}}, "signature"),
    ]:
        assert_oauth_error(
            await middleware_client.get(middleware_client.sign_proof(**overrides)),
            401,
            "invalid_dpop_proof",
            expected_message,
        )


async def test_a_token_is_rejected_without_a_proof_from_its_bound_key(middleware_client):
    assert_oauth_error(
        await middleware_client.get(middleware_client.sign_proof(key=ECKey.generate_key())),
        401,
        "invalid_token",
        "another key",
    )
    assert_oauth_error(
        await middleware_client.get(Authorization=f"Bearer {middleware_client.token}"),
        401,
        "invalid_token",
        "DPoP scheme",
    )
    response_without_proof = await middleware_client.http.get(
        f"{middleware_client.base_url}/who", headers={"Authorization": f"DPoP {middleware_client.token}"}
    )
    assert_oauth_error(response_without_proof, 401, "invalid_dpop_proof", "exactly one")


async def test_a_token_that_is_not_the_brokers_hop_to_this_agent_is_rejected(middleware_client, a2a_harness, broker):
    other_key = ECKey.generate_key()
    header = decode_header(middleware_client.token)
    claims = decode_claims(middleware_client.token)
    chain = await a2a_harness.start_chain("booking")
    sign_as_broker = broker.broker.keys.sign
    for token, expected_message in [
        (sign(other_key, {**header, "kid": "new", "jwk": other_key.as_dict(private=False)}, claims), "unknown key"),
        (sign(other_key, header, claims), "signature"),
        (sign(other_key, {**header, "alg": "none"}, claims), "is not signed"),
        (middleware_client.sign_proof(), "typ at+jwt"),
        (sign_as_broker("approval+jwt", claims), "typ at+jwt"),
        (sign_as_broker("at+jwt", {**claims, "exp": claims["iat"] - 1}), "expired"),
        (await chain.auth(broker.url("booking")).token(), "another agent"),
        ("not.a.jwt", "well-formed"),
    ]:
        middleware_client.token = token
        assert_oauth_error(await middleware_client.get(), 401, "invalid_token", expected_message)


async def test_malformed_requests_are_400(middleware_client):
    duplicate_headers = [("Authorization", f"DPoP {middleware_client.token}")] * 2 + [
        ("DPoP", middleware_client.sign_proof())
    ]
    assert_oauth_error(
        await middleware_client.http.get(f"{middleware_client.base_url}/who", headers=duplicate_headers),
        400,
        "invalid_request",
        "one Authorization",
    )
    assert_oauth_error(await middleware_client.get(Authorization="DPoP"), 400, "invalid_request", "no token")
    assert_oauth_error(await middleware_client.get(path="/x/%2e%2e/who"), 400, "invalid_request", "dot segment")


async def test_a_proof_works_once_even_in_a_race(middleware_client):
    proof = middleware_client.sign_proof()
    first_response, *other_responses = sorted(
        await asyncio.gather(*(middleware_client.get(proof) for _ in range(8))),
        key=lambda response: response.status_code,
    )
    assert first_response.status_code == 200
    for response in other_responses:
        assert_oauth_error(response, 401, "invalid_dpop_proof", "used before")


async def test_a_proof_with_a_future_iat_cannot_be_replayed_before_it_expires(middleware_client):
    now = int(time.time())
    proof = middleware_client.sign_proof(iat=now + 10)
    assert (await middleware_client.get(proof)).status_code == 200
    with time_machine.travel(now + 70, tick=False):
        assert (await middleware_client.get()).status_code == 200
        assert_oauth_error(await middleware_client.get(proof), 401, "invalid_dpop_proof", "used before")


async def test_a_restart_without_state_rejects_old_proofs_but_accepts_a_caller_with_a_slow_clock(
    middleware_client, broker, a2a_harness
):
    proof = middleware_client.sign_proof()
    assert (await middleware_client.get(proof)).status_code == 200
    with time_machine.travel(time.time() + 30):
        restarted_agent = hopseal.Agent(
            issuer=broker.issuer, agent_id="travel", key=broker.keys["travel"], url=middleware_client.base_url
        )
    middleware_client.replaceable_app.replace(hopseal.Middleware(create_service_app(), restarted_agent))
    assert_oauth_error(
        await middleware_client.get(proof), 401, "use_dpop_nonce", "from before this agent's state was created"
    )
    auth = (await a2a_harness.start_chain("travel")).auth(middleware_client.base_url)
    assert (await middleware_client.http.get(f"{middleware_client.base_url}/who", auth=auth)).status_code == 200
    await restarted_agent.aclose()


@pytest.mark.broker(agents={"booking": {"url": "https://b.test/svc"}})
@pytest.mark.parametrize("received", ["/who", "/svc/who"], ids=["proxy strips the path", "proxy keeps the path"])
async def test_htu_is_the_configured_url_whatever_the_host_header(broker, a2a_harness, middleware_client, received):
    middleware_client.replaceable_app.replace(hopseal.Middleware(create_service_app(), broker.agent("booking")))
    middleware_client.token = await (await a2a_harness.start_chain("booking")).auth("https://b.test/svc").token()
    assert (
        await middleware_client.get(middleware_client.sign_proof(htu="https://b.test/svc/who"), path=received)
    ).status_code == 200
    forged_headers = {"Host": "other.test", "X-Forwarded-Host": "other.test", "X-Forwarded-Proto": "https"}
    response = await middleware_client.get(
        middleware_client.sign_proof(htu=f"https://other.test{received}"), path=received, **forged_headers
    )
    assert_oauth_error(response, 401, "invalid_dpop_proof", "htu https://b.test/svc/who")


async def test_a_missing_middleware_scope_returns_403(middleware_client, a2a_harness):
    middleware_client.token = (
        await (await a2a_harness.start_chain("travel", scopes=[CHARGE])).auth(middleware_client.base_url).token()
    )
    response = await middleware_client.get()
    assert_oauth_error(response, 403, "insufficient_scope", BOOK)
    assert f'scope="{BOOK}"' in response.headers["WWW-Authenticate"]


@pytest.mark.parametrize("uses_add_middleware", [False, True], ids=["wrapped", "add_middleware"])
async def test_require_is_403_and_other_failures_stay_500(middleware_client, broker, uses_add_middleware):
    if uses_add_middleware:
        middleware_client.replaceable_app.app = create_service_app()
        middleware_client.replaceable_app.app.add_middleware(hopseal.Middleware, agent=broker.agent("travel"))
    assert_oauth_error(await middleware_client.get(path="/mail"), 403, "insufficient_scope", "mail:send")
    assert (await middleware_client.get(path="/broken")).status_code == 500


async def test_a_websocket_is_rejected(broker):
    sent_messages = []

    async def send(message):
        sent_messages.append(message)

    await hopseal.Middleware(create_service_app(), broker.agent("travel"))(
        {"type": "websocket", "path": "/who"}, None, send
    )
    assert sent_messages == [{"type": "websocket.close", "code": 1008}]


async def test_requests_get_503_while_the_brokers_keys_are_unavailable(middleware_client, broker):
    async with broker.stopped():
        response = await middleware_client.get()
    assert response.status_code == 503
    assert response.json()["error"] == "temporarily_unavailable"


async def test_a_plain_service_is_paid_once_for_a_key(broker, a2a_harness, alice):
    await broker.host("payments", hopseal.Middleware(create_service_app(), broker.agent("payments")))
    url = broker.url("payments")
    async with httpx.AsyncClient(auth=(await a2a_harness.start_chain("payments")).auth(url), timeout=30) as http:
        payment_request = asyncio.create_task(http.post(f"{url}/pay"))
        await wait_until(a2a_harness.list_approvals)
        await alice.approve(f"{broker.issuer}/approvals/{(await a2a_harness.list_approval_ids())[0]}")
        assert (await payment_request).json() == "412.50"
        repeated_response = await http.post(f"{url}/pay")
    assert repeated_response.status_code == 409
    assert repeated_response.json()["error"] == "already_redeemed"


async def test_a_plain_service_returns_401_when_the_broker_reports_its_hop_revoked(broker, a2a_harness):
    await broker.host("payments", hopseal.Middleware(create_service_app(), broker.agent("payments")))
    url = f"{broker.url('payments')}/pay"
    chain = await a2a_harness.start_chain("payments")
    token = await chain.auth(broker.url("payments")).token()
    await chain.end()
    headers = {"Authorization": f"DPoP {token}", "DPoP": make_proof(broker.keys["app"], "POST", url, token=token)}
    async with httpx.AsyncClient() as http:
        response = await http.post(url, headers=headers)
    assert response.status_code == 401
    assert response.json()["error"] == "invalid_token"
    assert "revoked" in response.json()["error_description"]


async def test_the_challenge_links_to_the_protected_resource_metadata(broker):
    agent = hopseal.Agent(issuer=broker.issuer, agent_id="travel", key=broker.keys["travel"], url="https://a.test/rpc")
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(hopseal.Middleware(create_service_app(), agent))
    ) as http:
        url = "https://a.test/.well-known/oauth-protected-resource/rpc"
        assert f'resource_metadata="{url}"' in (await http.get(agent.url)).headers["WWW-Authenticate"]
        metadata = (await http.get(url)).json()
    ProtectedResourceMetadata(metadata).validate()
    assert metadata["resource"] == agent.url
    assert metadata["authorization_servers"] == [broker.issuer]
    await agent.aclose()
