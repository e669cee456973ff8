"""Client authentication with `private_key_jwt` (RFC 7523)."""

import asyncio
import time
from collections import Counter

import pytest
from joserfc.jwk import ECKey, OctKey

from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.signing import OMIT


@pytest.mark.parametrize(
    ("claims", "expected_message"),
    [
        ({"sub": "travel"}, "iss and sub"),
        ({"iss": "nobody"}, "No agent has the ID 'nobody'"),
        ({"aud": "https://other.test"}, "only aud"),
        ({"aud": OMIT}, "only aud"),
        ({"exp": 1}, "expired"),
        ({"exp": OMIT}, "needs exp"),
        ({"exp": "99999999999"}, "needs exp"),
        ({"exp": float("nan")}, "needs exp"),
        ({"exp": 2**39}, "must expire within"),
        ({"iat": True}, "needs iat"),
        ({"nbf": 2**39}, "nbf"),
        ({"jti": OMIT}, "needs jti"),
        ({"jti": "x" * 10_000}, "needs jti"),
        ({"jti": "\ud800"}, "needs jti"),
    ],
)
async def test_assertion_with_one_wrong_claim_is_rejected(oauth, claims, expected_message):
    assert_oauth_error(
        await oauth.start(client_assertion=oauth.build_assertion("app", **claims)),
        "invalid_client",
        expected_message,
        401,
    )


async def test_issuer_is_the_only_audience(oauth, broker):
    for audience in ([broker.issuer, "https://other.test"], f"{broker.issuer}/token", f"{broker.issuer}/"):
        response = await oauth.start(client_assertion=oauth.build_assertion("app", aud=audience))
        assert_oauth_error(response, "invalid_client", "only aud", 401)
    assert_success(await oauth.start(client_assertion=oauth.build_assertion("app", aud=[broker.issuer])))


async def test_only_a_registered_key_signs(oauth):
    unregistered_key = ECKey.generate_key()
    for assertion, expected_message in [
        (oauth.build_assertion("app", key=oauth.keys["mallory"]), "signature"),
        (
            oauth.build_assertion(
                "app", key=unregistered_key, header={"kid": "new", "jwk": unregistered_key.as_dict(private=False)}
            ),
            "unknown key",
        ),
        (oauth.build_assertion("app", header={"alg": "none"}), "not signed with one of"),
        (oauth.build_assertion("app", key=OctKey.generate_key(256)), "not signed with one of"),
        (oauth.build_assertion("app", header={"crit": ["x"], "x": 1}), "well-formed"),
        (oauth.build_assertion("app", header={"typ": "dpop+jwt"}), "another kind of JWT"),
        ("a.b.c", "well-formed"),
        ("é", "well-formed"),
    ]:
        assert_oauth_error(await oauth.start(client_assertion=assertion), "invalid_client", expected_message, 401)


async def test_client_id_must_be_the_signer(oauth):
    response = await oauth.start(client_id="app", client_assertion=oauth.build_assertion("mallory"))
    assert_oauth_error(response, "invalid_client", "registered for app", 401)


async def test_other_authentication_methods_are_rejected(oauth):
    assert_oauth_error(
        await oauth.start(client_assertion=OMIT, client_id="app"), "invalid_client", "client_assertion", 401
    )
    assert_oauth_error(await oauth.start(client_secret="s"), "invalid_client", "alone", 401)


@pytest.mark.both_databases
async def test_assertion_works_once_across_endpoints(oauth):
    chain, assertion = await oauth.create_chain(), oauth.build_assertion("payments")
    assert_success(await oauth.take_lease("payments", chain["payments"], client_assertion=assertion))
    assert_oauth_error(
        await oauth.request_approval(chain["payments"], client_assertion=assertion),
        "invalid_client",
        "used before",
        401,
    )


async def test_rejected_request_consumes_its_assertion(oauth):
    assertion = oauth.build_assertion("app")
    assert_oauth_error(
        await oauth.start(client_assertion=assertion, target="payments"), "invalid_target", "may not call"
    )
    assert_oauth_error(await oauth.start(client_assertion=assertion), "invalid_client", "used before", 401)


async def test_reencoded_signature_is_still_a_replay(oauth):
    assertion = oauth.build_assertion("app")
    assert_success(await oauth.start(client_assertion=assertion))
    assert_oauth_error(await oauth.start(client_assertion=assertion + "=="), "invalid_client", "used before", 401)


async def test_assertion_ids_are_scoped_to_the_agent(oauth):
    assert_success(await oauth.revoke("mallory", "nothing", client_assertion=oauth.build_assertion("mallory", jti="1")))
    assert_success(await oauth.start(client_assertion=oauth.build_assertion("app", jti="1")))


@pytest.mark.both_databases
async def test_duplicate_assertions_in_one_commit_yield_one_token(oauth):
    chain, assertion = await oauth.create_chain(), oauth.build_assertion("travel")
    concurrent_requests = [
        oauth.exchange("travel", chain["travel"], "booking", client_assertion=assertion) for _ in range(20)
    ]
    assert Counter(response.status_code for response in await asyncio.gather(*concurrent_requests)) == {200: 1, 401: 19}


@pytest.mark.both_databases
async def test_replay_is_rejected_after_a_restart(oauth, broker):
    assertion, proof = oauth.build_assertion("app"), oauth.build_proof("app")
    assert_success(await oauth.start(client_assertion=assertion, proof=proof))
    async with broker.stopped():
        pass
    assert_oauth_error(await oauth.start(client_assertion=assertion), "invalid_client", "used before", 401)
    assert_oauth_error(await oauth.start(proof=proof), "invalid_dpop_proof", "used before")


async def test_replay_records_outlast_the_whole_window(oauth, time_machine, purge_expired_rows):
    now = int(time.time())
    time_machine.move_to(now, tick=False)
    assertion, proof = oauth.build_assertion("app", iat=now + 10, exp=now + 71), oauth.build_proof("app", iat=now + 10)
    assert_success(await oauth.start(client_assertion=assertion, proof=proof))
    time_machine.shift(70)
    await purge_expired_rows()
    assert_oauth_error(await oauth.start(client_assertion=assertion), "invalid_client", "used before", 401)
    assert_oauth_error(await oauth.start(proof=proof), "invalid_dpop_proof", "used before")
