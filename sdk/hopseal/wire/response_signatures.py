"""A callee's signature over one HTTP response body, for the hop that requested it."""

import base64
import hashlib

from hopseal.wire import jose

REQUEST_HEADER = "Hopseal-Sign-Response"
SIGNATURE_HEADER = "Hopseal-Response-Signature"
SIGNATURE_TYP = "response+jwt"


def sign_response(key: jose.PrivateKey, body: bytes, hop_id: str) -> str:
    return key.sign(_build_claims(body, hop_id), typ=SIGNATURE_TYP, kid=key.public.thumbprint)


def verify_response(keys: jose.KeySet, signature: str, body: bytes, hop_id: str) -> None:
    """Raise InvalidToken unless one of `keys` signed `body` for the hop `hop_id`."""
    jose.require_type(signature, SIGNATURE_TYP)
    claims = keys.verify(signature)
    for name, expected in _build_claims(body, hop_id).items():
        if claims.get(name) != expected:
            raise jose.InvalidToken(f"has a claim {name} that does not match the response")


def _build_claims(body: bytes, hop_id: str) -> dict[str, str]:
    digest = base64.urlsafe_b64encode(hashlib.sha256(body).digest()).rstrip(b"=")
    return {"hop": hop_id, "digest": digest.decode()}
