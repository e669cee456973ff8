"""Which keys, headers and claims are acceptable."""

import functools
import math

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from joserfc.jwk import ECKey, OKPKey, RSAKey

from hopseal.wire import jose
from hopseal.wire.jose import ExpiredToken, InvalidToken, KeySet, PrivateKey, PublicKey, UnknownKey
from tests.support.signing import decode, decode_header, encode, sign

KEY, OTHER_KEY = PrivateKey.generate(), PrivateKey.generate()
JWK = KEY.public.jwk
CLAIMS = {"sub": "alice"}


@functools.cache
def get_private_key(kind):
    if kind == "RSA":
        return PrivateKey(rsa.generate_private_key(65537, 2048))
    return KEY if kind == "EC" else PrivateKey(ed25519.Ed25519PrivateKey.generate())


@functools.cache
def get_joserfc_key(kind):
    return {"EC": ECKey, "RSA": RSAKey, "OKP": OKPKey}[kind].import_key(get_private_key(kind).to_pem())


def build_rsa_jwk(bits):
    return {"kty": "RSA", "e": "AQAB", "n": encode((2**bits - 1).to_bytes((bits + 7) // 8))}


def build_nested_json(depth):
    """An object, with arrays and objects in turn inside it."""
    value = 1
    for level in range(depth, 0, -1):
        value = {"a": value} if level % 2 else [value]
    return value


@pytest.mark.parametrize(
    ("kind", "algorithm"), [("EC", "ES256"), ("RSA", "PS256"), ("RSA", "RS256"), ("OKP", "Ed25519"), ("OKP", "EdDSA")]
)
def test_another_librarys_signature_verifies_under_the_same_thumbprint(kind, algorithm):
    joserfc_key = get_joserfc_key(kind)
    public_key = PublicKey(joserfc_key.as_dict(private=False))
    assert public_key.verify(sign(joserfc_key, {"alg": algorithm}, CLAIMS)) == CLAIMS
    assert public_key.thumbprint == joserfc_key.thumbprint()


@pytest.mark.parametrize(("kind", "algorithm"), [("EC", "ES256"), ("RSA", "PS256"), ("OKP", "Ed25519")])
def test_public_jwk_verifies_the_private_keys_signature(kind, algorithm):
    key = get_private_key(kind)
    assert key.to_public_jwk() == key.public.jwk | {"kid": key.public.thumbprint, "alg": algorithm, "use": "sig"}
    assert PublicKey(key.to_public_jwk()).verify(key.sign(CLAIMS)) == CLAIMS


def test_rsa_key_with_alg_rejects_other_algorithms():
    key = PublicKey(get_private_key("RSA").public.jwk | {"alg": "RS256"})
    with pytest.raises(InvalidToken, match="does not fit"):
        key.verify(get_private_key("RSA").sign(CLAIMS))


def test_an_ed25519_key_takes_both_names_of_its_algorithm():
    key = PublicKey(get_private_key("OKP").public.jwk | {"alg": "EdDSA"})
    assert key.verify(get_private_key("OKP").sign(CLAIMS)) == CLAIMS


@pytest.mark.parametrize(("valid_bits", "invalid_bits"), [(2048, 2047), (8192, 8193)])
def test_an_rsa_key_has_2048_to_8192_bits(valid_bits, invalid_bits):
    assert PublicKey(build_rsa_jwk(valid_bits)).jwk == build_rsa_jwk(valid_bits)
    with pytest.raises(ValueError, match=f"{invalid_bits} bits"):
        PublicKey(build_rsa_jwk(invalid_bits))


def test_jwk_with_a_private_member_is_rejected():
    for member in ("d", "p", "q", "dp", "dq", "qi", "oth", "k"):
        with pytest.raises(ValueError, match="private"):
            PublicKey(JWK | {member: "AQAB"})


@pytest.mark.parametrize(
    ("jwk", "reason"),
    [
        (None, "not a JWK"),
        *((JWK | {member: []}, "not a JWK") for member in ("kty", "crv", "kid")),
        (JWK | {"crv": "P-384"}, "P-256"),
        (JWK | {"use": "enc"}, "not meant for signing"),
        (JWK | {"alg": "RS256"}, "not meant for signing"),
        ({"kty": "EC", "crv": "P-256"}, "malformed"),
        (JWK | {"x": 1}, "malformed"),
        (JWK | {"x": "AQAB"}, "malformed"),
        (JWK | {"x": JWK["y"]}, "malformed"),
    ],
)
def test_invalid_jwk_is_rejected(jwk, reason):
    with pytest.raises(ValueError, match=reason):
        PublicKey(jwk)


def test_a_private_key_is_on_a_known_curve_and_not_encrypted():
    assert PrivateKey.from_pem(KEY.to_pem()).public.jwk == JWK
    key = ec.generate_private_key(ec.SECP256K1())
    with pytest.raises(ValueError, match="P-256"):
        PrivateKey(key)
    encryption = serialization.BestAvailableEncryption(b"password")
    encrypted = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    unknown_curve = KEY.to_pem().replace(b"AwEH", b"AwEI", 1)  # The end of the curve's OID.
    for pem in (b"text", encrypted, unknown_curve):
        with pytest.raises(ValueError, match="unencrypted"):
            PrivateKey.from_pem(pem)


@pytest.mark.parametrize(("kind", "algorithm"), [("EC", "ES256"), ("OKP", "EdDSA")])
def test_a_detached_signature_holds_only_for_its_payload_and_key(kind, algorithm):
    key = get_private_key(kind)
    protected, signature = key.sign_detached(b"card")
    assert decode_header(protected) == {"alg": algorithm, "typ": "JOSE", "kid": key.public.thumbprint}
    assert key.public.has_signed(protected, b"card", signature)
    assert not key.public.has_signed(protected, b"other", signature)
    assert not key.public.has_signed("junk", b"card", signature)
    assert not OTHER_KEY.public.has_signed(protected, b"card", signature)


@pytest.mark.parametrize(
    ("key_kid", "token_kid"),
    [("a", "a"), ("a", None), (None, "b"), pytest.param("a", KEY.public.thumbprint, id="thumbprint")],
)
def test_a_key_set_tries_each_key_that_the_kid_does_not_rule_out(key_kid, token_kid):
    keys = KeySet([OTHER_KEY.public, PublicKey(JWK | ({"kid": key_kid} if key_kid else {}))])
    assert keys.verify(KEY.sign(CLAIMS, **({"kid": token_kid} if token_kid else {}))) == CLAIMS


def test_key_set_distinguishes_unknown_key_from_bad_signature_and_ignores_header_jwk():
    keys = KeySet([PublicKey(JWK | {"kid": "a"})])
    with pytest.raises(UnknownKey):
        keys.verify(KEY.sign(CLAIMS, kid="b"))
    with pytest.raises(InvalidToken, match="does not match"):
        keys.verify(OTHER_KEY.sign(CLAIMS, kid="a", jwk=OTHER_KEY.public.jwk))


def test_invalid_token_message_names_its_subject():
    with pytest.raises(InvalidToken) as raised:
        KEY.public.verify("junk")
    assert str(raised.value) == "The token is not a well-formed JWT."
    assert raised.value.describe("subject_token") == "The subject_token is not a well-formed JWT."


def test_only_a_short_header_is_cached():
    parsed_lengths = []
    parse = jose.cache_by_header(8)(lambda segment: parsed_lengths.append(len(segment)))
    for length in (1, 1, 1024, 1024, 1025, 1025):
        parse("x" * length)
    assert parsed_lengths == [1, 1024, 1025, 1025]


def test_valid_segment_skips_the_pyjwt_decoder(monkeypatch):
    monkeypatch.delattr("jwt.PyJWS._decode_base64url_segment")
    for raw in (b"\xfb", b"\xfb\xff", b"\xfb\xff\xff", b"longer text"):
        assert jose._jws._decode_base64url_segment(encode(raw).encode(), "payload") == raw


def test_a_token_has_at_most_32768_characters():
    token = KEY.sign(CLAIMS, typ="a")
    assert jose.parse_unverified_header(token.ljust(32_768, "A")) == {"alg": "ES256", "typ": "a"}
    with pytest.raises(InvalidToken, match="longer than"):
        jose.parse_unverified_header(token.ljust(32_769, "A"))


@pytest.mark.parametrize(
    ("token", "reason"),
    [
        *((f"{encode(header)}.e30.", "not signed with") for header in ({}, {"alg": "none"}, {"alg": "HS256"})),
        ("junk", "well-formed"),
        (f"{encode({'alg': 'ES256'})}.e30.\ud800", "well-formed"),
        (f"{encode({'alg': 'ES256'})}.e30", "well-formed"),
    ],
    ids=["no alg", "none", "HS256", "junk", "not ASCII", "two segments"],
)
def test_a_token_that_is_malformed_or_not_signed_with_a_public_key_is_never_read(token, reason):
    for parse in (KEY.public.verify, jose.parse_unverified_claims):
        with pytest.raises(InvalidToken, match=reason):
            parse(token)


@pytest.mark.parametrize("payload", [b"[]", b"{", b"\xff"])
def test_a_signed_payload_is_a_json_object(payload):
    with pytest.raises(InvalidToken, match="JSON object"):
        KEY.public.verify(KEY.sign_payload(payload, {}))


def test_claims_and_headers_nest_32_deep_and_no_more():
    deepest = build_nested_json(32) | {"b": []}
    assert KEY.public.verify(KEY.sign(deepest, **deepest)) == deepest
    for token in (
        KEY.sign(build_nested_json(33)),
        KEY.sign(CLAIMS, **build_nested_json(33)),
        KEY.sign_payload(b"[" * 20_000, {}),
    ):
        with pytest.raises(InvalidToken, match="nested"):
            KEY.public.verify(token)


def test_claims_can_be_read_before_their_key_is_known():
    assert jose.parse_unverified_claims(OTHER_KEY.sign(CLAIMS)) == CLAIMS


def test_claims_are_signed_as_compact_utf_8():
    assert decode(KEY.sign({"a": "é", "b": 1}).split(".")[1]) == '{"a":"é","b":1}'.encode()


def test_require_type_rejects_another_typ():
    token = KEY.sign(CLAIMS, typ="approval+jwt")
    jose.require_type(token, "at+jwt", "approval+jwt")
    with pytest.raises(InvalidToken, match="typ at"):
        jose.require_type(token, "at+jwt")


def test_a_text_claim_is_1_to_256_printable_characters():
    for value in ("x", "x" * 256):
        assert jose.get_text_claim({"jti": value}, "jti") == value
    for value in (None, 1, ["x"], "", "x" * 257, "a\nb"):
        with pytest.raises(InvalidToken, match="needs jti"):
            jose.get_text_claim({"jti": value}, "jti")


def test_a_time_claim_is_a_bounded_number_rounded_down():
    assert [jose.get_time_claim({"iat": value}, "iat") for value in (0, 1.9, 2**40 - 1)] == [0, 1, 2**40 - 1]
    for value in (None, "1", True, -1, 2**40, math.nan, math.inf):
        with pytest.raises(InvalidToken, match="needs iat"):
            jose.get_time_claim({"iat": value}, "iat")


def test_token_expires_at_exp_without_leeway():
    assert jose.require_current({"exp": 1000}, now=999.999) == 1000
    for now in (1000, 1001):
        with pytest.raises(ExpiredToken):
            jose.require_current({"exp": 1000}, now=now)
    with pytest.raises(InvalidToken, match="needs exp"):
        jose.require_current({}, now=0)


@pytest.mark.parametrize("name", ["iat", "nbf"])
def test_a_signers_clock_may_be_ten_seconds_ahead(name):
    assert jose.require_current({"exp": 2000, name: 1010}, now=1000) == 2000
    with pytest.raises(InvalidToken, match=f"{name} .* future"):
        jose.require_current({"exp": 2000, name: 1010}, now=999.999)
    with pytest.raises(InvalidToken, match=f"needs {name}"):
        jose.require_current({"exp": 2000, name: None}, now=1000)
