"""JWTs made with joserfc, so that the broker is checked against an implementation other than its own."""

import base64
import json

from joserfc import jws

OMIT = object()
_ALGORITHMS = {"EC": "ES256", "RSA": "RS256", "OKP": "Ed25519", "oct": "HS256"}


def encode(value):
    raw = value if isinstance(value, bytes) else json.dumps(value).encode()
    return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()


def decode(segment):
    return base64.urlsafe_b64decode(segment + "==")


def remove_omitted(fields):
    return {name: value for name, value in fields.items() if value is not OMIT}


def sign(key, header, claims):
    """Signs `header` and `claims` without validating them."""
    header = remove_omitted({"alg": _ALGORITHMS[key.key_type], **header})
    signing_input = f"{encode(header)}.{encode(remove_omitted(claims))}"
    if header["alg"] == "none":
        return f"{signing_input}."
    algorithm = jws.JWSRegistry.algorithms["Ed25519" if header["alg"] == "EdDSA" else header["alg"]]
    return f"{signing_input}.{encode(algorithm.sign(signing_input.encode(), key))}"


def decode_claims(token):
    return json.loads(decode(token.split(".")[1]))


def decode_header(token):
    return json.loads(decode(token.split(".")[0]))
