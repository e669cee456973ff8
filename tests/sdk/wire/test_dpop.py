"""Creation and verification of DPoP proofs."""

import pytest
from joserfc.jwk import ECKey

from hopseal.wire.dpop import make_proof, verify_proof
from hopseal.wire.jose import InvalidToken, PrivateKey
from tests.support.signing import OMIT, decode_claims, sign

KEY, OTHER_KEY = ECKey.generate_key(), ECKey.generate_key()
NOW, URL = 1_800_000_000, "https://pay.example/a2a"
# RFC 9449 §7.1
TOKEN, ATH = "Kz~8mXK1EalYznwH-LC-1fBAo.4Ljp~zsPE_NeO.gxU", "fUHyO2r2Z3DZ53EsNrWBb0xWXoaNy59IiKCAqksmQEo"


def build_proof(key=KEY, header=None, **claims):
    default_header = {"typ": "dpop+jwt", "jwk": key.as_dict(private=False)}
    return sign(
        key, default_header | (header or {}), {"jti": "1", "htm": "POST", "htu": URL, "iat": NOW, "ath": ATH} | claims
    )


def verify_test_proof(proof, *, now=NOW, url=URL, token=TOKEN):
    return verify_proof(proof, method="POST", url=url, now=now, token=token)


def test_a_verified_proof_names_its_key_its_time_and_its_nonce():
    verified = verify_test_proof(build_proof(nonce="n"), now=NOW + 5)
    assert (verified.thumbprint, verified.issued_at, verified.nonce) == (KEY.thumbprint(), NOW, "n")
    assert verify_test_proof(build_proof()).nonce is None


@pytest.mark.parametrize(("valid_age", "invalid_age"), [(60, 60.001), (-10, -10.001)])
def test_a_proof_may_be_sixty_seconds_old_or_ten_ahead(valid_age, invalid_age):
    assert verify_test_proof(build_proof(), now=NOW + valid_age).replay_expires_at == NOW + 61
    with pytest.raises(InvalidToken, match="has iat"):
        verify_test_proof(build_proof(), now=NOW + invalid_age)


def test_replay_key_depends_only_on_key_and_jti():
    first = verify_test_proof(build_proof()).replay_key
    assert verify_test_proof(build_proof(iat=NOW + 1)).replay_key == first
    assert verify_test_proof(build_proof(jti="2")).replay_key != first
    assert verify_test_proof(build_proof(OTHER_KEY)).replay_key != first


def test_both_urls_are_normalised():
    equivalent_url = "https://PAY.example:443/x/../%612a?query"
    assert (
        verify_test_proof(build_proof(htu=equivalent_url))
        == verify_test_proof(build_proof(), url=equivalent_url)
        == verify_test_proof(build_proof())
    )


def test_a_url_has_at_most_2048_characters():
    longest = URL.ljust(2048, "x")
    assert verify_test_proof(build_proof(htu=longest), url=longest).issued_at == NOW
    with pytest.raises(InvalidToken, match="htu"):
        verify_test_proof(build_proof(htu=f"{longest}x"), url=f"{longest}x")


def test_a_proof_that_comes_with_no_token_needs_no_hash():
    assert verify_test_proof(build_proof(ath=OMIT), token=None).issued_at == NOW


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"header": {"typ": "JWT"}}, "typ"),
        ({"header": {"jwk": OMIT}}, "jwk"),
        ({"header": {"jwk": KEY.as_dict(private=True)}}, "private"),
        ({"header": {"jwk": OTHER_KEY.as_dict(private=False)}}, "signature"),
        ({"jti": OMIT}, "jti"),
        ({"htm": "post"}, "htm"),
        ({"htu": OMIT}, "htu"),
        ({"htu": f"{URL}/"}, "htu"),
        ({"htu": "/a2a"}, "htu"),
        ({"iat": OMIT}, "iat"),
        ({"ath": OMIT}, "ath"),
        ({"ath": ATH.lower()}, "ath"),
        ({"nonce": 1}, "nonce"),
    ],
)
def test_invalid_proof_is_rejected(overrides, reason):
    with pytest.raises(InvalidToken, match=reason):
        verify_test_proof(build_proof(**overrides))


def test_make_proof_uses_a_new_jti_and_omits_the_query_and_unused_claims(time_machine):
    time_machine.move_to(NOW + 0.9, tick=False)
    key = PrivateKey.generate()
    minimal_proof, full_proof = (
        make_proof(key, "POST", f"{URL}?secret"),
        make_proof(key, "POST", URL, token=TOKEN, nonce="n"),
    )
    assert verify_test_proof(minimal_proof, token=None).replay_key != verify_test_proof(full_proof).replay_key
    assert decode_claims(minimal_proof) == {
        "jti": decode_claims(minimal_proof)["jti"],
        "htm": "POST",
        "htu": URL,
        "iat": NOW,
    }
    assert verify_test_proof(full_proof).nonce == "n"
