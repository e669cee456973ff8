"""One worker's in-memory copy of the broker's signing keys."""

import time
from collections.abc import Sequence
from typing import Any

from hopseal.wire import jose
from hopseal.wire.jose import Claims, InvalidToken, PrivateKey, PublicKey
from hopseal_broker.errors import OperatorError
from hopseal_broker.keys.caching_key_set import CachingKeySet
from hopseal_broker.keys.encryption import Vault
from hopseal_broker.rules import key_rotation
from hopseal_broker.store.models import SigningKey

SIGNING_KEY_PURPOSE = "signing key"  # An HKDF input: changing it makes stored keys unreadable.


class SigningKeys:
    """Signs and verifies the broker's tokens. Call `load` first.

    Attributes:
        version: The published key IDs, separated by spaces.
    """

    def __init__(self, issuer: str, vault: Vault) -> None:
        self._issuer = issuer
        self._vault = vault
        self.version = ""

    def generate_key(self, signs_from: float) -> SigningKey:
        key = PrivateKey.generate()
        ciphertext = self._vault.encrypt(SIGNING_KEY_PURPOSE, key.to_pem())
        return SigningKey(kid=key.public.thumbprint, jwk=key.to_public_jwk(), sealed=ciphertext, signs_from=signs_from)

    def load(self, rows: Sequence[SigningKey]) -> None:
        """Loads all stored keys, oldest first, and selects the one that signs until the next call."""
        states = key_rotation.compute_key_states([row.signs_from for row in rows], now=time.time())
        signing_row = next(row for row in rows[states.index("signing") :] if row.sealed)
        try:
            self._private_key = PrivateKey.from_pem(self._vault.decrypt(SIGNING_KEY_PURPOSE, signing_row.sealed or ""))
        except ValueError:
            hint = "Restore the secret file that the database was created with."
            raise OperatorError(f"{self._vault.path} is not the secret of this database. {hint}") from None
        self._all_jwks = [row.jwk for row in rows]
        self._published_jwks = [row.jwk for row, state in zip(rows, states, strict=True) if state != "retired"]
        version = " ".join(jwk["kid"] for jwk in self._published_jwks)
        if version != self.version:
            # A new set has an empty verification cache, so tokens signed by a removed key stop verifying.
            self._public_keys = CachingKeySet(map(PublicKey, self._published_jwks))
            self.version = version

    def get_jwks(self) -> dict[str, Any]:
        return {"keys": self._published_jwks}

    def get_receipt_jwks(self) -> dict[str, Any]:
        """Returns a JWKS that includes retired keys, which old receipts need."""
        return {"keys": self._all_jwks}

    def sign(self, typ: str, claims: Claims) -> str:
        key = self._private_key
        return self._public_keys.sign(key, {"iss": self._issuer, **claims}, typ=typ, kid=key.public.thumbprint)

    def has_key_for_token(self, token: str) -> bool:
        kid = jose.parse_unverified_header(token).get("kid")
        return any(key.kid == kid for key in self._public_keys.keys)

    def verify(self, token: str, *types: str) -> Claims:
        """Returns the claims of `token`. The caller checks `exp` and `iat`.

        Raises:
            InvalidToken: Its `typ` is not in `types`, or this broker did not sign it.
        """
        jose.require_type(token, *types)
        claims = self._public_keys.verify(token)
        if claims.get("iss") != self._issuer:
            raise InvalidToken("is from another issuer")
        return claims
