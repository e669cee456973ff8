"""DPoP proofs (RFC 9449)."""

import secrets
import time
from dataclasses import dataclass

from hopseal.wire import jose, urls
from hopseal.wire.jose import InvalidToken, PrivateKey, PublicKey

MAX_AGE = 60


@dataclass(frozen=True, slots=True)
class Proof:
    """A verified proof. The verifier must still reject it if `replay_key` has been used before."""

    thumbprint: str
    issued_at: int
    nonce: str | None
    replay_key: str
    replay_expires_at: int


def make_proof(key: PrivateKey, method: str, url: str, *, token: str | None = None, nonce: str | None = None) -> str:
    claims = {"jti": secrets.token_urlsafe(16), "htm": method, "htu": urls.normalise(url), "iat": int(time.time())}
    if token is not None:
        claims["ath"] = jose.compute_digest(token)
    if nonce is not None:
        claims["nonce"] = nonce
    return key.sign(claims, typ="dpop+jwt", jwk=key.public.jwk)


def verify_proof(proof: str, *, method: str, url: str, now: float, token: str | None = None) -> Proof:
    """Verify `proof` (RFC 9449 §4.3). `url` must come from configuration, never from the Host header."""
    jose.require_type(proof, "dpop+jwt")
    key = _load_proof_key(proof.partition(".")[0])
    claims = key.verify(proof)
    proof_id = jose.get_text_claim(claims, "jti")
    if claims.get("htm") != method:
        raise InvalidToken(f"must have htm {method}")
    try:
        claimed_url = jose.get_text_claim(claims, "htu", limit=2048)
        expected_url = urls.normalise(url)
        # `make_proof` has already normalised htu, and a second pass would change a URL with a stray %.
        is_same_url = claimed_url == expected_url or urls.normalise(claimed_url) == expected_url
    except ValueError:
        is_same_url = False
    if not is_same_url:
        raise InvalidToken(f"must have htu {url}")
    issued_at = jose.get_time_claim(claims, "iat")
    if not -jose.CLOCK_LEAD <= now - issued_at <= MAX_AGE:
        raise InvalidToken(
            f"has iat {issued_at - now:+.0f} s from now, outside -{MAX_AGE} s to +{jose.CLOCK_LEAD} s; check the clocks"
        )
    if token is not None and claims.get("ath") != jose.compute_digest(token):
        raise InvalidToken("has an ath that is not the hash of this token")
    return Proof(
        thumbprint=key.thumbprint,
        issued_at=issued_at,
        nonce=jose.get_text_claim(claims, "nonce") if "nonce" in claims else None,
        replay_key=jose.compute_digest(f"proof {key.thumbprint} {proof_id}"),
        replay_expires_at=issued_at + MAX_AGE + 1,
    )


@jose.cache_by_header(16_384)  # Loading a key costs half as much as checking a signature.
def _load_proof_key(header_segment: str) -> PublicKey:
    try:
        return PublicKey(jose.parse_unverified_header(header_segment).get("jwk"), name="its jwk")
    except ValueError as error:
        raise InvalidToken(f"has an unusable key: {error}") from None
