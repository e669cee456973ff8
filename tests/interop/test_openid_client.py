"""Unmodified openid-client against the broker. The library validates each response's format; the tests, its content."""

import json

import httpx
import pytest

from tests.interop.openid_client import LibraryError
from tests.support.oauth_client import CIBA, TOKEN_TYPE_PREFIX
from tests.support.sample_config import BOOK, CHARGE, PAYMENT

with_and_without_nonces = pytest.mark.parametrize(
    "nonces", [False, pytest.param(True, marks=pytest.mark.broker(dpop_nonces=True))], ids=["no nonces", "nonces"]
)


def expect_oauth_error(error, reason):
    return pytest.raises(LibraryError, match=f"^ResponseBodyError {error}: .*{reason}")


async def verify_hop(openid_client, holder, tokens):
    claims = await openid_client(holder, "verify", tokens["access_token"], "at+jwt")
    assert (tokens["token_type"], tokens["scope"]) == ("dpop", claims["scope"])
    assert tokens["expires_in"] == claims["exp"] - claims["iat"]
    assert (claims["client_id"], claims["cnf"]) == (holder, {"jkt": await openid_client(holder, "thumbprint")})
    return claims


@with_and_without_nonces
async def test_discovery_then_the_code_flow_with_par_and_dpop(openid_client, broker, alice, nonces):
    metadata = await openid_client.discover("app", "oauth2")
    assert openid_client.traffic == [("/.well-known/oauth-authorization-server", 200)]
    assert await openid_client.discover("app", "oidc") == metadata
    assert openid_client.traffic == [("/.well-known/openid-configuration", 200)]
    assert (metadata["issuer"], metadata["authorization_response_iss_parameter_supported"]) == (broker.issuer, True)

    pushed = await openid_client.push_authorization_request()
    assert openid_client.traffic == [("/par", 400)] * nonces + [("/par", 201)]
    assert set(httpx.URL(pushed["url"]).params) == {"client_id", "request_uri"}
    callback = await alice.allow(pushed["url"], scopes=[BOOK])
    tokens = await openid_client("app", "authorizationCodeGrant", callback, pushed["checks"])
    assert openid_client.traffic == [("/token", 200), ("/jwks", 200)]
    hop, identity = await verify_hop(openid_client, "app", tokens), tokens["id_token_claims"]
    assert (hop["sub"], hop["aud"], hop["scope"]) == ("corp|alice", broker.url("travel"), BOOK)
    assert (identity["sub"], identity["nonce"]) == ("corp|alice", pushed["checks"]["expectedNonce"])

    with expect_oauth_error("invalid_grant", "used before"):
        await openid_client("app", "authorizationCodeGrant", callback, pushed["checks"])
    assert await openid_client("app", "tokenIntrospection", tokens["refresh_token"]) == {"active": False}

    pushed = await openid_client.push_authorization_request()
    await openid_client("app", "newProofKey")
    with expect_oauth_error("invalid_grant", "dpop_jkt"):
        await openid_client("app", "authorizationCodeGrant", await alice.allow(pushed["url"]), pushed["checks"])
    assert openid_client.traffic == [("/token", 400)] * (1 + nonces)


async def test_exchange_lease_refresh_introspection_and_revocation(openid_client, broker, alice):
    async def is_active(agent, token):
        return (await openid_client(agent, "tokenIntrospection", token))["active"]

    started = await openid_client.start_chain(alice)
    first = await verify_hop(openid_client, "app", started)
    exchanged = await openid_client.exchange("travel", started, resource=broker.url("booking"), scope=BOOK)
    second = await verify_hop(openid_client, "travel", exchanged)
    assert exchanged["issued_token_type"] == TOKEN_TYPE_PREFIX + "access_token"
    assert (second["sub"], second["txn"]) == ("corp|alice", first["txn"])
    assert (second["aud"], second["scope"]) == (broker.url("booking"), BOOK)
    assert second["act"] == {"sub": "travel", "act": {"sub": "app"}}
    with expect_oauth_error("invalid_target", "may_call"):
        await openid_client.exchange("travel", started, audience="payments")

    leased = await openid_client.exchange("travel", started, requested_token_type=TOKEN_TYPE_PREFIX + "refresh_token")
    assert (leased["token_type"], leased["issued_token_type"]) == ("n_a", TOKEN_TYPE_PREFIX + "refresh_token")
    lease = leased["access_token"]
    refreshed = await openid_client("travel", "refreshTokenGrant", lease, {"audience": "booking"})
    third = await verify_hop(openid_client, "travel", refreshed)
    assert (third["txn"], third["act"], third["scope"]) == (first["txn"], second["act"], f"{CHARGE} {BOOK}")
    assert "refresh_token" not in refreshed

    for party in ("travel", "booking"):
        introspection = await openid_client(party, "tokenIntrospection", exchanged["access_token"])
        assert introspection == {"active": True, "token_type": "DPoP", **second}
    assert await openid_client("mallory", "tokenIntrospection", exchanged["access_token"]) == {"active": False}

    with expect_oauth_error("unauthorized_client", "issued to"):
        await openid_client("mallory", "tokenRevocation", lease)
    await openid_client("travel", "tokenRevocation", lease)
    assert not await is_active("booking", refreshed["access_token"])
    assert await is_active("booking", exchanged["access_token"])
    with expect_oauth_error("invalid_grant", "revoked"):
        await openid_client("travel", "refreshTokenGrant", lease, {"audience": "booking"})
    await openid_client("app", "tokenRevocation", started["refresh_token"])
    assert not await is_active("booking", exchanged["access_token"])


@pytest.mark.broker(agents={"app": {"acts_alone": True}})
async def test_client_credentials_start_a_chain_for_an_agent_that_acts_alone(openid_client, broker):
    target = {"resource": broker.url("travel")}
    tokens = await openid_client("app", "clientCredentialsGrant", target | {"scope": BOOK})
    hop = await verify_hop(openid_client, "app", tokens)
    assert (hop["sub"], hop["aud"], hop["scope"]) == ("agent|app", broker.url("travel"), BOOK)
    renewed = await verify_hop(
        openid_client, "app", await openid_client("app", "refreshTokenGrant", tokens["refresh_token"], target)
    )
    assert (renewed["txn"], renewed["scope"]) == (hop["txn"], BOOK)
    assert renewed["jti"] != hop["jti"]
    with expect_oauth_error("unauthorized_client", "acts_alone"):
        await openid_client("travel", "clientCredentialsGrant", {"audience": "booking"})


@with_and_without_nonces
async def test_ciba_requests_polls_and_redeems_once(openid_client, alice, nonces):
    to_booking = await openid_client.exchange("travel", await openid_client.start_chain(alice), audience="booking")
    inbound = await openid_client.exchange("booking", to_booking, audience="payments")
    details = {"authorization_details": json.dumps([PAYMENT])}
    request = details | {"scope": "openid", "login_hint_token": inbound["access_token"], "binding_message": "Lisbon"}
    approval = await openid_client("payments", "initiateBackchannelAuthentication", request)
    notice = await openid_client("payments", "verify", approval["notice"], "notice+jwt")
    assert (approval["interval"], notice["asker"], await alice.inbox()) == (1, "payments", [notice["url"]])
    with expect_oauth_error("authorization_pending", "not answered"):
        await openid_client("payments", "genericGrantRequest", CIBA, {"auth_req_id": approval["auth_req_id"]})
    assert openid_client.traffic == [("/token", 400)] * (1 + nonces)

    await alice.approve(notice["url"])
    without_interval = approval | {"interval": 0}  # The library sleeps before its first poll.
    tokens = await openid_client("payments", "pollBackchannelAuthenticationGrant", without_interval)
    assert (tokens["token_type"], tokens["authorization_details"]) == ("dpop", [PAYMENT])
    assert tokens["id_token_claims"]["sub"] == "corp|alice"
    assert (await openid_client("payments", "tokenIntrospection", tokens["access_token"]))["active"]

    redemption = details | {"token": tokens["access_token"], "idempotency_key": "first"}
    redeemed = await openid_client("payments", "redeem", redemption)
    assert redeemed["status"] == 200, redeemed
    receipt = await openid_client("payments", "verify", redeemed["receipt"], "receipt+jwt", "receipt_jwks_uri")
    assert (receipt["jti"], receipt["redeemed"]) == (notice["approval_id"], PAYMENT)
    assert receipt["path"] == ["app", "travel", "booking", "payments"]
    assert await openid_client("payments", "redeem", redemption) == redeemed
    duplicate = await openid_client("payments", "redeem", redemption | {"idempotency_key": "second"})
    assert (duplicate["status"], duplicate["error"], duplicate["receipt"]) == (
        409,
        "already_redeemed",
        redeemed["receipt"],
    )
    assert await openid_client("payments", "tokenIntrospection", tokens["access_token"]) == {"active": False}

    approval = await openid_client("payments", "initiateBackchannelAuthentication", request)
    await alice.deny(*await alice.inbox())
    with expect_oauth_error("access_denied", "denied"):
        await openid_client("payments", "pollBackchannelAuthenticationGrant", approval | {"interval": 0})
