"""Token exchange (RFC 8693): issuing hops and leases."""

import asyncio
import itertools

import pytest
from joserfc import jwt
from joserfc.jwk import ECKey, KeySet

from tests.support.oauth_client import TOKEN_TYPE_PREFIX, assert_oauth_error, assert_success
from tests.support.sample_config import BOOK, CHARGE
from tests.support.signing import OMIT, decode_claims, decode_header, sign


@pytest.mark.both_databases
async def test_audience_exchanges_a_hop_for_one_bound_to_its_own_key(oauth, broker):
    chain = await oauth.create_chain()
    hop = jwt.decode(chain["payments"], KeySet.import_key_set(assert_success(await oauth.get(f"{broker.issuer}/jwks"))))
    first = decode_claims(chain["travel"])
    assert (hop.header["typ"], hop.header["alg"]) == ("at+jwt", "ES256")
    assert hop.claims == {
        "iss": broker.issuer,
        "sub": "corp|alice",
        "aud": broker.url("payments"),
        "client_id": "booking",
        "act": {"sub": "booking", "act": {"sub": "travel", "act": {"sub": "app"}}},
        "txn": first["txn"],
        "txn_exp": first["iat"] + 3600,
        "scope": CHARGE,
        "cnf": {"jkt": oauth.proof_keys["booking"].thumbprint()},
        "jti": hop.claims["jti"],
        "iat": hop.claims["iat"],
        "exp": first["iat"] + 120,
    }


async def test_response_has_the_members_of_rfc_8693(oauth, broker):
    token = assert_success(await oauth.start())["access_token"]
    response = await oauth.exchange("travel", token, OMIT, resource=broker.url("booking"), scope=BOOK)
    body = assert_success(response)
    assert (body["token_type"], body["issued_token_type"], body["scope"]) == (
        "DPoP",
        TOKEN_TYPE_PREFIX + "access_token",
        BOOK,
    )
    assert "refresh_token" not in body
    assert response.headers["Cache-Control"] == "no-store"


async def test_only_the_audience_can_exchange(oauth):
    chain = await oauth.create_chain()
    for agent, target in (("mallory", "payments"), ("travel", "booking")):
        assert_oauth_error(
            await oauth.exchange(agent, chain["booking"], target), "invalid_request", "addressed to another agent"
        )
        assert_oauth_error(
            await oauth.take_lease(agent, chain["booking"]), "invalid_request", "addressed to another agent"
        )


async def test_scope_only_shrinks(oauth):
    downscoped_hop, chain = assert_success(await oauth.start(scope=BOOK))["access_token"], await oauth.create_chain()
    assert_oauth_error(
        await oauth.exchange("travel", downscoped_hop, "booking", scope=f"{BOOK} {CHARGE}"), "invalid_scope", "source"
    )
    assert_oauth_error(
        await oauth.exchange("booking", chain["booking"], "payments", scope=BOOK), "invalid_scope", "The edge"
    )
    booking_hop = assert_success(await oauth.exchange("travel", downscoped_hop, "booking"))["access_token"]
    assert_oauth_error(await oauth.exchange("booking", booking_hop, "payments"), "invalid_scope", "none of the scopes")


async def test_hop_needs_an_edge_and_one_target(oauth, broker):
    chain = await oauth.create_chain()
    for target, form, expected_message in [
        ("payments", {}, "travel may not call 'payments'"),
        ("nobody", {}, "may not call"),
        (OMIT, {}, "Name the callee"),
        (OMIT, {"resource": broker.url("booking") + "/"}, f"use '{broker.url('booking')}'"),
        ("booking", {"resource": broker.url("payments")}, "different agents"),
        (["booking", "booking"], {}, "more than once"),
    ]:
        assert_oauth_error(
            await oauth.exchange("travel", chain["travel"], target, **form), "invalid_target", expected_message
        )
    assert_oauth_error(await oauth.exchange("payments", chain["payments"], "booking"), "invalid_target", "may not call")


@pytest.mark.broker(agents={"booking": {"may_call": {"travel": [BOOK], "app": [BOOK], "payments": [CHARGE]}}})
async def test_no_agent_appears_twice(oauth):
    chain = await oauth.create_chain()
    for earlier in ("travel", "app"):
        assert_oauth_error(
            await oauth.exchange("booking", chain["booking"], earlier), "invalid_target", "already in this path"
        )


LONGEST_PATH = ["app", *(f"a{index}" for index in range(2, 10))]


@pytest.mark.broker(
    agents={"a9": {}} | {caller: {"may_call": {callee: [BOOK]}} for caller, callee in itertools.pairwise(LONGEST_PATH)}
)
async def test_path_has_at_most_eight_agents(oauth):
    token = assert_success(await oauth.start(target="a2"))["access_token"]
    for caller, callee in itertools.pairwise(LONGEST_PATH[1:-1]):
        token = assert_success(await oauth.exchange(caller, token, callee))["access_token"]
    assert_oauth_error(await oauth.exchange("a8", token, "a9"), "invalid_request", "at most 8")


async def test_hop_never_outlives_its_source(oauth, advance_clock):
    token = assert_success(await oauth.start())["access_token"]
    advance_clock(100)
    assert (
        decode_claims(assert_success(await oauth.exchange("travel", token, "booking"))["access_token"])["exp"]
        == decode_claims(token)["exp"]
    )
    advance_clock(20)
    assert_oauth_error(await oauth.exchange("travel", token, "booking"), "invalid_request", "expired")
    assert_oauth_error(await oauth.take_lease("travel", token), "invalid_request", "expired")


@pytest.mark.parametrize(
    ("form", "expected_message"),
    [
        ({"actor_token": "x", "actor_token_type": TOKEN_TYPE_PREFIX + "jwt"}, "no actor_token"),
        ({"requested_token_type": TOKEN_TYPE_PREFIX + "saml2"}, "requested_token_type"),
        ({"subject_token_type": TOKEN_TYPE_PREFIX + "refresh_token"}, "subject_token_type"),
        ({"subject_token_type": TOKEN_TYPE_PREFIX + "id_token"}, "broker's own"),
        ({"subject_token_type": OMIT}, "subject_token_type is missing"),
    ],
)
async def test_exchange_with_one_wrong_parameter_is_rejected(oauth, form, expected_message):
    token = assert_success(await oauth.start())["access_token"]
    assert_oauth_error(await oauth.exchange("travel", token, "booking", **form), "invalid_request", expected_message)


async def test_hop_not_signed_by_the_broker_is_rejected(oauth):
    token, key = assert_success(await oauth.start())["access_token"], ECKey.generate_key()
    header, claims = decode_header(token), decode_claims(token) | {"sub": "corp|bob"}
    for forged, expected_message in [
        (sign(key, header, claims), "signature"),
        (sign(key, header | {"kid": "new", "jwk": key.as_dict(private=False)}, claims), "signed neither by the broker"),
        (sign(key, header | {"alg": "none"}, claims), "not signed with one of"),
    ]:
        assert_oauth_error(await oauth.exchange("travel", forged, "booking"), "invalid_request", expected_message)


@pytest.mark.both_databases
async def test_lease_outlasts_its_source_and_keeps_its_scope_and_path(oauth, advance_clock):
    chain = await oauth.create_chain()
    body = assert_success(await oauth.take_lease("booking", chain["booking"]))
    assert (body["token_type"], body["issued_token_type"]) == ("N_A", TOKEN_TYPE_PREFIX + "refresh_token")
    advance_clock(600)
    for _ in range(2):
        refreshed = assert_success(await oauth.refresh("booking", body["access_token"], "payments"))
        assert "refresh_token" not in refreshed
    before, after = decode_claims(chain["payments"]), decode_claims(refreshed["access_token"])
    assert all(after[name] == before[name] for name in ("sub", "txn", "act", "scope", "aud"))
    assert after["exp"] == after["iat"] + 120


async def test_lease_is_accepted_only_from_its_agent_and_only_as_a_lease(oauth):
    chain = await oauth.create_chain()
    lease = assert_success(await oauth.take_lease("booking", chain["booking"]))["access_token"]
    assert_oauth_error(await oauth.refresh("mallory", lease, "payments"), "invalid_grant", "another agent's lease")
    assert_oauth_error(await oauth.request_approval(lease, agent="mallory"), "invalid_request", "another agent's lease")
    assert_oauth_error(await oauth.exchange("booking", lease, "payments"), "invalid_request", "typ at+jwt")
    assert_oauth_error(await oauth.take_lease("booking", lease), "invalid_request", "typ at+jwt")
    assert_oauth_error(await oauth.refresh("booking", chain["booking"], "payments"), "invalid_grant", "typ lease+jwt")
    assert_oauth_error(
        await oauth.take_lease("booking", chain["booking"], audience="payments"), "invalid_target", "no target"
    )
    assert_oauth_error(
        await oauth.take_lease("booking", chain["booking"], scope="mail:send"), "invalid_scope", "keeps its source's"
    )


@pytest.mark.broker(chain_seconds=86400)
async def test_only_the_root_lease_exceeds_an_hour_and_none_outlives_its_ancestor(oauth, advance_clock):
    started = assert_success(await oauth.start())
    upper = assert_success(await oauth.take_lease("travel", started["access_token"]))
    assert upper["expires_in"] == 3600
    advance_clock(3000)
    hop = assert_success(await oauth.refresh("travel", upper["access_token"], "booking"))["access_token"]
    lower = assert_success(await oauth.take_lease("booking", hop))["access_token"]
    assert decode_claims(lower)["exp"] == decode_claims(upper["access_token"])["exp"]
    advance_clock(601)
    assert_oauth_error(await oauth.refresh("booking", lower, "payments"), "invalid_grant", "expired")
    assert_success(await oauth.refresh("app", started["refresh_token"], "travel"))


@pytest.mark.broker(chain_seconds=60)
async def test_nothing_outlives_the_chain(oauth, advance_clock):
    chain = await oauth.create_chain()
    lease = assert_success(await oauth.take_lease("booking", chain["booking"]))["access_token"]
    approval = await oauth.create_approval(chain=chain)
    assert {decode_claims(token)["exp"] for token in (*chain.values(), lease, approval["notice"])} == {
        decode_claims(lease)["txn_exp"]
    }
    advance_clock(60)
    assert_oauth_error(await oauth.refresh("app", chain["lease"], "travel"), "invalid_grant", "expired")


@pytest.mark.both_databases
async def test_rejected_hop_never_fails_the_others_in_its_commit(oauth):
    live, revoked = await oauth.create_chain(), await oauth.create_chain()
    assert_success(await oauth.revoke("app", revoked["lease"]))
    concurrent_requests = [oauth.exchange("travel", chain["travel"], "booking") for chain in [live, revoked] * 15]
    concurrent_requests += [oauth.request_approval(chain["payments"]) for chain in [live, revoked]]
    assert [response.status_code for response in await asyncio.gather(*concurrent_requests)] == [200, 400] * 16


async def test_openid_only_scope_is_rejected(oauth):
    chain = await oauth.create_chain()
    assert_oauth_error(
        await oauth.exchange("travel", chain["travel"], "booking", scope="openid"), "invalid_scope", "names none"
    )
