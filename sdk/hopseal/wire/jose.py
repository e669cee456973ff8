"""Keys and signed JWTs. PyJWT parses and verifies; this module decides which keys and claims are acceptable."""

import binascii
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, Self, cast

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from jwt.algorithms import OKPAlgorithm
from jwt.utils import base64url_encode

from hopseal.wire import json_limits

Claims = Mapping[str, Any]

MAX_TOKEN_LENGTH = 32_768
CLOCK_LEAD = 10  # Seconds that a signer's clock may run ahead of the verifier's.
RSA_BITS = range(2048, 8193)
_MAX_CACHED_HEADER_LENGTH = 1024

# By `kty` and `crv`: the algorithms, with the signing algorithm first, and the thumbprint members (RFC 7638 §3.2).
_KEY_TYPES = {
    ("EC", "P-256"): (("ES256",), ("crv", "kty", "x", "y")),
    ("RSA", None): (("PS256", "RS256"), ("e", "kty", "n")),
    ("OKP", "Ed25519"): (("Ed25519", "EdDSA"), ("crv", "kty", "x")),
}
ALGORITHMS = tuple(name for names, _ in _KEY_TYPES.values() for name in names)
_PRIVATE_MEMBERS = frozenset({"d", "p", "q", "dp", "dq", "qi", "oth", "k"})

_encode_compact_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


class _JWS(jwt.PyJWS):
    @staticmethod
    def _decode_base64url_segment(segment: bytes, name: str) -> bytes:
        """Decode canonical base64url without PyJWT's per-character Python loop.

        That loop costs half as much as verifying the signature. A segment that fails here falls back to PyJWT.
        """
        try:
            return binascii.a2b_base64(
                segment, alphabet=binascii.URLSAFE_BASE64_ALPHABET, padded=False, strict_mode=True, canonical=True
            )
        except binascii.Error:
            return jwt.PyJWS._decode_base64url_segment(segment, name)


_jws = _JWS(algorithms=ALGORITHMS)
_jws.register_algorithm("Ed25519", OKPAlgorithm())  # RFC 9864's name, which PyJWT lacks.


class InvalidToken(Exception):
    """A JWT failed validation. `str(error)` is a complete sentence about "the token", and never quotes the token.

    Args:
        problem: The predicate of that sentence, such as "has another issuer".
    """

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return self.describe("token")

    def describe(self, token_name: str) -> str:
        """Return the message with `token_name`, such as "subject_token" or "DPoP proof", as its subject."""
        return f"The {token_name} {self.problem}."


class ExpiredToken(InvalidToken):
    """The token's `exp` has passed."""


class UnknownKey(InvalidToken):
    """No key in the key set matches the token's `kid`."""


def encode_claims(claims: Claims) -> bytes:
    """Return `claims` as compact UTF-8 JSON."""
    return _encode_compact_json(claims).encode()


def compute_digest(text: str) -> str:
    """Return the base64url SHA-256 digest of `text`, as in thumbprints and `ath`."""
    return base64url_encode(hashlib.sha256(text.encode()).digest()).decode()


class PublicKey:
    """A public signing key. An unsupported, weak or private `jwk` raises a ValueError about `name`."""

    def __init__(self, jwk: object, *, name: str = "the key") -> None:
        if not isinstance(jwk, dict) or not all(
            isinstance(jwk.get(member, ""), str) for member in ("kty", "crv", "kid")
        ):
            raise ValueError(f"{name} is not a JWK")
        if not _PRIVATE_MEMBERS.isdisjoint(jwk):
            raise ValueError(f"{name} holds private key material")
        key_type = _KEY_TYPES.get((jwk.get("kty", ""), jwk.get("crv")))
        if key_type is None:
            raise ValueError(f"{name} is not a P-256, RSA or Ed25519 key")
        algorithms, members = key_type
        if jwk.get("use", "sig") != "sig" or jwk.get("alg", algorithms[0]) not in algorithms:
            raise ValueError(f"{name} is not meant for signing with {' or '.join(algorithms)}")
        try:
            self.jwk: dict[str, str] = {member: jwk[member] for member in members}
            key = _jws.get_algorithm_by_name(algorithms[0]).from_jwk(self.jwk)
        except jwt.PyJWTError, KeyError, TypeError, ValueError:
            raise ValueError(f"{name} is malformed: one of {', '.join(members)} is missing or invalid") from None
        if isinstance(key, rsa.RSAPublicKey):
            if key.key_size not in RSA_BITS:
                raise ValueError(f"{name} has {key.key_size} bits, where RSA needs {RSA_BITS[0]} to {RSA_BITS[-1]}")
            if "alg" in jwk:
                algorithms = (jwk["alg"],)
        self.kid: str | None = jwk.get("kid")
        self.thumbprint = compute_digest(json.dumps(self.jwk, separators=(",", ":")))
        self._keys_by_algorithm = {algorithm: jwt.Key.load(key, algorithm, jws=_jws) for algorithm in algorithms}

    def verify(self, token: str) -> Claims:
        """Verify the signature of `token`, and return its claims for the caller to validate."""
        return _parse_claims(self.verify_payload(token))

    def verify_payload(self, token: str) -> bytes:
        key = self._keys_by_algorithm.get(parse_unverified_header(token)["alg"])
        if key is None:
            raise InvalidToken("names an algorithm that does not fit the key")
        try:
            return cast(bytes, _jws.decode_complete(token, key)["payload"])
        except jwt.InvalidSignatureError:
            raise InvalidToken("has a signature that does not match the key") from None
        except jwt.PyJWTError:
            raise InvalidToken("is not a well-formed JWT") from None

    def has_signed(self, protected: str, payload: bytes, signature: str) -> bool:
        """Return whether this key signed a JWS with the detached `payload` (RFC 7515, appendix F)."""
        try:
            key = self._keys_by_algorithm[parse_unverified_header(protected)["alg"]]
            _jws.decode(f"{protected}.{base64url_encode(payload).decode()}.{signature}", key)
        except InvalidToken, KeyError, jwt.PyJWTError:
            return False
        return True


class KeySet:
    """One signer's public keys. A key that a token carries in its own header is never used."""

    def __init__(self, keys: Iterable[PublicKey]) -> None:
        self.keys = tuple(keys)

    def verify(self, token: str) -> Claims:
        return _parse_claims(self.verify_payload(token))

    def verify_payload(self, token: str) -> bytes:
        kid = parse_unverified_header(token).get("kid")
        last_error: InvalidToken | None = None
        for key in self.keys:
            if kid in (None, key.thumbprint) or key.kid in (kid, None):
                try:
                    return key.verify_payload(token)
                except InvalidToken as error:
                    last_error = error
        raise last_error or UnknownKey("is signed with an unknown key")


class PrivateKey:
    """An agent's signing key. Create one with `generate` or `from_pem`.

    Args:
        key: A P-256, RSA or Ed25519 private key from the `cryptography` package.

    Raises:
        ValueError: `key` has another type, or is an RSA key outside 2048 to 8192 bits.
    """

    def __init__(self, key: object) -> None:
        if isinstance(key, ec.EllipticCurvePrivateKey) and isinstance(key.curve, ec.SECP256R1):
            self._algorithm = "ES256"
        elif isinstance(key, rsa.RSAPrivateKey):
            self._algorithm = "PS256"
        elif isinstance(key, ed25519.Ed25519PrivateKey):
            self._algorithm = "Ed25519"
        else:
            raise ValueError("the private key is not a P-256, RSA or Ed25519 key")
        self._key = key
        self._signer = jwt.Key.load(key, self._algorithm, jws=_jws)
        self.public = PublicKey(self._signer.Algorithm.to_jwk(key.public_key(), as_dict=True))

    @classmethod
    def generate(cls) -> Self:
        """Return a new P-256 key."""
        return cls(ec.generate_private_key(ec.SECP256R1()))

    @classmethod
    def from_pem(cls, pem: bytes) -> Self:
        """Load a key.

        Args:
            pem: An unencrypted P-256, RSA or Ed25519 private key in PEM format.

        Returns:
            The key.

        Raises:
            ValueError: `pem` is malformed, encrypted, or an unsupported key.
        """
        try:
            key = serialization.load_pem_private_key(pem, password=None)
        except TypeError, ValueError, UnsupportedAlgorithm:
            raise ValueError("the data is not an unencrypted private key in PEM form") from None
        return cls(key)

    def to_pem(self) -> bytes:
        """Return the private key as unencrypted PKCS #8 PEM."""
        return self._key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )

    def to_public_jwk(self) -> dict[str, str]:
        """Return the public key as a JWK, with its thumbprint as `kid`."""
        return {**self.public.jwk, "kid": self.public.thumbprint, "alg": self._algorithm, "use": "sig"}

    def sign_detached(self, payload: bytes) -> tuple[str, str]:
        """Return the protected header and the signature. Ed25519 is named EdDSA, which more verifiers support."""
        key = jwt.Key.load(self._key, self._algorithm.replace("Ed25519", "EdDSA"), jws=_jws)
        token = _jws.encode(payload, key, headers={"typ": "JOSE", "kid": self.public.thumbprint})
        protected, _, signature = token.split(".")
        return protected, signature

    def sign(self, claims: Claims, **header: object) -> str:
        return self.sign_payload(encode_claims(claims), header)

    def sign_payload(self, payload: bytes, header: dict[str, object]) -> str:
        return _jws.encode(payload, self._signer, headers=header)


def parse_unverified_header(token: str) -> Claims:
    if len(token) > MAX_TOKEN_LENGTH:
        raise InvalidToken(f"is longer than {MAX_TOKEN_LENGTH} characters")
    if not token.isascii():
        raise InvalidToken("is not a well-formed JWT")
    return _parse_header(token.partition(".")[0])


def cache_by_header[T](size: int) -> Callable[[Callable[[str], T]], Callable[[str], T]]:
    """Return an `lru_cache` decorator that skips long header segments, which could otherwise exhaust memory."""

    def decorate(parse: Callable[[str], T]) -> Callable[[str], T]:
        parse_cached = lru_cache(size)(parse)

        def parse_segment(segment: str) -> T:
            return parse_cached(segment) if len(segment) <= _MAX_CACHED_HEADER_LENGTH else parse(segment)

        return parse_segment

    return decorate


@cache_by_header(1024)  # A signer sends the same header every time.
def _parse_header(segment: str) -> Claims:
    try:
        json_limits.check_json_limits(_jws._decode_base64url_segment(segment.encode(), "header"), name="its header")
        header = _jws.get_unverified_header(f"{segment}..")
    except jwt.PyJWTError:
        raise InvalidToken("is not a well-formed JWT") from None
    except json_limits.JsonLimitExceeded as error:
        raise InvalidToken(f"is malformed: {error}") from None
    if header.get("alg") not in ALGORITHMS:
        raise InvalidToken(f"is not signed with one of {', '.join(ALGORITHMS)}")
    return header


def parse_unverified_claims(token: str) -> Claims:
    """Return the claims without verifying the signature. They must not be used for authorization."""
    parse_unverified_header(token)
    try:
        return _parse_claims(_jws.decode(token, options={"verify_signature": False}))
    except jwt.PyJWTError:
        raise InvalidToken("is not a well-formed JWT") from None


def _parse_claims(payload: bytes) -> Claims:
    try:
        claims = json_limits.parse_json(payload, name="its payload")
    except json_limits.JsonLimitExceeded as error:
        raise InvalidToken(f"is malformed: {error}") from None
    except ValueError:
        claims = None
    if not isinstance(claims, dict):
        raise InvalidToken("does not hold a JSON object")
    return claims


def require_type(token: str, *expected: str) -> None:
    # RFC 8725 §3.11: one signer issues several kinds of JWT, and `typ` distinguishes them.
    if parse_unverified_header(token).get("typ") not in expected:
        raise InvalidToken(f"does not have typ {' or '.join(expected)}")


def get_text_claim(claims: Claims, name: str, *, limit: int = 256) -> str:
    value = claims.get(name)
    if not isinstance(value, str) or not 0 < len(value) <= limit or not value.isprintable():
        raise InvalidToken(f"needs {name} as printable text of 1 to {limit} characters")
    return value


def get_time_claim(claims: Claims, name: str) -> int:
    value = claims.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**40:
        raise InvalidToken(f"needs {name} as a number of seconds")
    return math.floor(value)


def require_current(claims: Claims, *, now: float) -> int:
    """Validate `exp`, and `iat` and `nbf` if present, against `now`. Return `exp`."""
    expires_at = get_time_claim(claims, "exp")
    if now >= expires_at:
        raise ExpiredToken(f"expired {now - expires_at:.0f} s ago; if it is new, check the clocks")
    for name in ("iat", "nbf"):
        if name not in claims:
            continue
        clock_lead = get_time_claim(claims, name) - now
        if clock_lead > CLOCK_LEAD:
            raise InvalidToken(f"has {name} {clock_lead:.0f} s in the future; check the clocks")
    return expires_at
