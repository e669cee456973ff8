"""Starting a chain with the user's consent."""

import asyncio

import pytest
from joserfc.jwk import ECKey

from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.sample_config import BOOK, CHARGE
from tests.support.signing import OMIT, decode_claims


@pytest.mark.both_databases
async def test_code_starts_a_chain_for_the_consenting_user(oauth, broker):
    bob = await broker.person("bob")
    body = assert_success(
        await oauth.exchange_code(await bob.allow(oauth.build_authorize_url(scope="openid", nonce="n")))
    )
    hop, id_token_claims = decode_claims(body["access_token"]), decode_claims(body["id_token"])
    assert (hop["sub"], hop["aud"], hop["act"]) == ("local|bob", broker.url("travel"), {"sub": "app"})
    assert hop["scope"] == body["scope"] == f"{CHARGE} {BOOK}"
    assert (id_token_claims["sub"], id_token_claims["aud"], id_token_claims["nonce"]) == ("local|bob", "app", "n")
    assert (
        decode_claims(assert_success(await oauth.refresh("app", body["refresh_token"], "travel"))["access_token"])[
            "txn"
        ]
        == hop["txn"]
    )


async def test_consent_limits_the_scopes_of_the_chain(oauth, alice):
    body = assert_success(await oauth.exchange_code(await alice.allow(oauth.build_authorize_url(), scopes=[BOOK])))
    assert body["scope"] == BOOK
    assert_oauth_error(
        await oauth.refresh("app", body["refresh_token"], "travel", scope=CHARGE), "invalid_scope", "source"
    )


async def test_code_is_bound_to_its_request(oauth, alice, broker):
    redirect = await alice.allow(oauth.build_authorize_url(dpop_jkt=oauth.proof_keys["app"].thumbprint()))
    for form, error, expected_message in [
        ({"agent": "mallory"}, "invalid_grant", "another agent"),
        ({"code": "guess"}, "invalid_grant", "unknown"),
        ({"code_verifier": "y" * 43}, "invalid_grant", "code_verifier"),
        ({"code_verifier": "é" * 43}, "invalid_grant", "code_verifier"),
        ({"code_verifier": OMIT}, "invalid_grant", "code_verifier"),
        ({"redirect_uri": broker.url("app")}, "invalid_grant", "redirect_uri"),
        ({"proof": oauth.build_proof("app", key=ECKey.generate_key())}, "invalid_grant", "dpop_jkt"),
        ({"resource": broker.url("booking")}, "invalid_target", "not the one"),
    ]:
        assert_oauth_error(await oauth.exchange_code(redirect, **form), error, expected_message)
    assert_success(await oauth.exchange_code(redirect, resource=broker.url("travel")))


async def test_resource_may_be_named_at_the_token_endpoint(oauth, alice, broker):
    redirect = await alice.allow(oauth.build_authorize_url(resource=OMIT))
    assert_oauth_error(await oauth.exchange_code(redirect), "invalid_target", "Name the callee")
    assert_success(await oauth.exchange_code(redirect, resource=broker.url("travel")))


async def test_code_expires_in_a_minute(oauth, alice, advance_clock):
    redirect = await alice.allow(oauth.build_authorize_url())
    advance_clock(60)
    assert_oauth_error(await oauth.exchange_code(redirect), "invalid_grant", "has expired")


@pytest.mark.both_databases
async def test_reused_code_ends_the_chain_that_it_started(oauth, alice, advance_clock, purge_expired_rows):
    redirect = await alice.allow(oauth.build_authorize_url())
    lease = assert_success(await oauth.exchange_code(redirect))["refresh_token"]
    advance_clock(1800)
    await purge_expired_rows()
    assert_oauth_error(await oauth.exchange_code(redirect), "invalid_grant", "used before")
    assert_oauth_error(await oauth.refresh("app", lease, "travel"), "invalid_grant", "revoked")


@pytest.mark.both_databases
async def test_concurrent_uses_of_a_code_start_one_chain(oauth, alice):
    redirect = await alice.allow(oauth.build_authorize_url())
    responses = await asyncio.gather(*(oauth.exchange_code(redirect) for _ in range(10)))
    assert sorted(response.status_code for response in responses) == [200] + [400] * 9
