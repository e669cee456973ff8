"""A browser's push subscription. Any signed-in user can submit one, so its fields are untrusted."""

import base64
import hashlib
import json
import re
from dataclasses import asdict, dataclass
from typing import Self

from cryptography.hazmat.primitives.asymmetric import ec

from hopseal_broker.errors import InvalidRequest
from hopseal_broker.keys.encryption import Vault

MAX_ENDPOINT_LENGTH = 2048

# An HKDF input: changing it makes stored ciphertext unreadable.
_SUBSCRIPTION_PURPOSE = "push subscription of {principal}"

# A host name on the default port. Its resolved addresses are checked at each connection.
_ENDPOINT_PATTERN = re.compile(
    r"https://(?:[a-z0-9-]{1,63}\.){1,8}[a-z][a-z0-9-]{1,62}(?::443)?/[\w.~%!$&'()*+,;=:@/?-]*", re.ASCII
)


@dataclass(frozen=True, slots=True, repr=False)
class Subscription:
    endpoint: str
    p256dh: str
    auth: str

    def __post_init__(self) -> None:
        if len(self.endpoint) > MAX_ENDPOINT_LENGTH or not _ENDPOINT_PATTERN.fullmatch(self.endpoint):
            raise InvalidRequest("The endpoint must be an https URL with a host name, on port 443.")
        try:  # RFC 8291 §3.1 and §3.2.
            ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), _decode_key(self.p256dh, size=65))
            _decode_key(self.auth, size=16)
        except ValueError:
            raise InvalidRequest("Send a P-256 key as p256dh and 16 bytes as auth, in base64url.") from None

    @property
    def id(self) -> str:
        """The device ID, which push.js also computes. It covers `auth`, so the endpoint alone cannot claim a device."""
        return compute_device_id(self.endpoint, self.auth)

    @property
    def origin(self) -> str:
        return "https://" + self.endpoint.split("/")[2].removesuffix(":443")

    def encrypt(self, vault: Vault, principal: str) -> str:
        return vault.encrypt(_build_encryption_purpose(principal), json.dumps(asdict(self)).encode())

    @classmethod
    def decrypt(cls, vault: Vault, principal: str, ciphertext: str) -> Self:
        return cls(**json.loads(vault.decrypt(_build_encryption_purpose(principal), ciphertext)))


def compute_device_id(endpoint: str, auth: str) -> str:
    return hashlib.sha256(f"{endpoint} {auth}".encode()).hexdigest()


def _build_encryption_purpose(principal: str) -> str:
    return _SUBSCRIPTION_PURPOSE.format(principal=principal)


def _decode_key(text: str, *, size: int) -> bytes:
    if not re.fullmatch(r"[\w-]+={0,2}", text, re.ASCII):
        raise ValueError("The key is not base64url.")
    key = base64.urlsafe_b64decode(text)
    if len(key) != size:
        raise ValueError(f"The key has {len(key)} bytes; expected {size}.")
    return key
