"""DPoP proof verification: each check of RFC 9449 §4.3."""

import time

import pytest
from joserfc.jwk import ECKey, OctKey, OKPKey, RSAKey

from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.signing import OMIT, decode_claims


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"htm": "GET"}, "htm POST"),
        ({"htm": OMIT}, "htm POST"),
        ({"htu": "https://other.test/token"}, "must have htu"),
        ({"htu": ["https://b.test/token"]}, "needs htu"),
        ({"htu": "http://[/token"}, "must have htu"),
        ({"jti": {}}, "needs jti"),
        ({"jti": OMIT}, "needs jti"),
        ({"iat": OMIT}, "needs iat"),
        ({"iat": "1"}, "needs iat"),
        ({"header": {"typ": "JWT"}}, "typ dpop+jwt"),
        ({"header": {"alg": "none"}}, "not signed with one of"),
        ({"header": {"jwk": []}}, "not a JWK"),
        ({"header": {"jwk": OMIT}}, "not a JWK"),
        ({"header": {"jwk": {"kty": "EC", "crv": "P-256", "x": "AA", "y": 1}}}, "malformed"),
        ({"header": {"jwk": ECKey.generate_key().as_dict(private=False)}}, "signature"),
    ],
)
async def test_proof_with_one_defect_is_rejected(oauth, change, expected_message):
    assert_oauth_error(
        await oauth.start(proof=oauth.build_proof("app", **change)), "invalid_dpop_proof", expected_message
    )


@pytest.mark.filterwarnings("ignore:Key size")
async def test_private_symmetric_and_weak_keys_are_rejected(oauth):
    private = {"jwk": oauth.proof_keys["app"].as_dict(private=True)}
    for proof, expected_message in [
        (oauth.build_proof("app", header=private), "private key material"),
        (oauth.build_proof("app", key=OctKey.generate_key(256)), "not signed with one of"),
        (oauth.build_proof("app", key=RSAKey.generate_key(1024)), "1024 bits"),
    ]:
        assert_oauth_error(await oauth.start(proof=proof), "invalid_dpop_proof", expected_message)


async def test_every_advertised_algorithm_works(oauth, broker):
    metadata = assert_success(await oauth.get(f"{broker.issuer}/.well-known/oauth-authorization-server"))
    keys = {"ES": ECKey.generate_key(), "Ed": OKPKey.generate_key("Ed25519")}
    keys["RS"] = keys["PS"] = RSAKey.generate_key(2048)
    assert len(metadata["dpop_signing_alg_values_supported"]) == 5
    for algorithm in metadata["dpop_signing_alg_values_supported"]:
        key = keys[algorithm[:2]]
        token = assert_success(await oauth.start(proof=oauth.build_proof("app", key=key, header={"alg": algorithm})))[
            "access_token"
        ]
        assert decode_claims(token)["cnf"] == {"jkt": key.thumbprint()}


async def test_window_is_60_seconds_behind_and_10_ahead(oauth, time_machine):
    now = int(time.time())
    time_machine.move_to(now, tick=False)
    for offset in (-60, 10):
        assert_success(await oauth.start(proof=oauth.build_proof("app", iat=now + offset)))
    for offset in (-61, 11):
        assert_oauth_error(
            await oauth.start(proof=oauth.build_proof("app", iat=now + offset)),
            "invalid_dpop_proof",
            "check the clocks",
        )


async def test_exchange_takes_exactly_one_proof(oauth):
    token = assert_success(await oauth.start())["access_token"]
    assert_oauth_error(
        await oauth.exchange("travel", token, "booking", proof=OMIT), "invalid_dpop_proof", "exactly one"
    )
    second = [("DPoP", oauth.build_proof("travel"))]
    assert_oauth_error(
        await oauth.exchange("travel", token, "booking", headers=second), "invalid_dpop_proof", "exactly one"
    )


@pytest.mark.both_databases
async def test_proof_works_once(oauth):
    token, proof = assert_success(await oauth.start())["access_token"], oauth.build_proof("travel")
    assert_success(await oauth.exchange("travel", token, "booking", proof=proof))
    assert_oauth_error(
        await oauth.exchange("travel", token, "booking", proof=proof), "invalid_dpop_proof", "used before"
    )


async def test_htu_is_compared_after_normalising(oauth, broker):
    assert_success(
        await oauth.start(proof=oauth.build_proof("app", htu=f"HTTP://LOCALHOST:{broker.port}/x/../%74oken?a=b#c"))
    )
    for path in ("/Token", "/token/", "/redeem"):
        assert_oauth_error(
            await oauth.start(proof=oauth.build_proof("app", path)), "invalid_dpop_proof", "must have htu"
        )


@pytest.mark.broker(issuer="https://b.test/svc")
@pytest.mark.parametrize("forwarded_path", ["", "/svc"])
async def test_behind_a_proxy_htu_is_the_public_url(oauth, broker, forwarded_path):
    at = f"http://127.0.0.1:{broker.port}{forwarded_path}"
    assert_success(await oauth.start(at=at))
    other = oauth.build_proof("app", htu="https://other.test/svc/token")
    headers = [("Host", "other.test"), ("X-Forwarded-Host", "other.test"), ("X-Forwarded-Proto", "https")]
    assert_oauth_error(
        await oauth.start(at=at, proof=other, headers=headers), "invalid_dpop_proof", "https://b.test/svc/token"
    )


@pytest.mark.broker(dpop_nonces=True)
async def test_nonce_challenge_does_not_consume_the_assertion_and_the_nonce_expires(oauth, advance_clock):
    assertion = oauth.build_assertion("app")
    challenge = await oauth.start(client_assertion=assertion)
    assert_oauth_error(challenge, "use_dpop_nonce", "DPoP-Nonce")
    nonce = challenge.headers["DPoP-Nonce"]
    assert_oauth_error(
        await oauth.start(proof=oauth.build_proof("app", nonce="made-up")), "use_dpop_nonce", "DPoP-Nonce"
    )
    assert_success(await oauth.start(client_assertion=assertion, proof=oauth.build_proof("app", nonce=nonce)))
    advance_clock(241)
    assert_oauth_error(await oauth.start(proof=oauth.build_proof("app", nonce=nonce)), "use_dpop_nonce", "DPoP-Nonce")
