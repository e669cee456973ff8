"""A key set that caches the results of signature verification."""

from collections import OrderedDict
from collections.abc import Iterable

from hopseal.wire.jose import Claims, KeySet, PrivateKey, PublicKey, encode_claims


class CachingKeySet(KeySet):
    """Verifies each token's signature once. Callers must still check expiry and revocation at each use."""

    MAX_TOKENS = 8192
    MAX_TOKEN_LENGTH = 2048

    def __init__(self, keys: Iterable[PublicKey]) -> None:
        super().__init__(keys)
        self._payloads: OrderedDict[str, bytes] = OrderedDict()

    def sign(self, key: PrivateKey, claims: Claims, **header: object) -> str:
        """Sign `claims`, and cache the token as verified if `key` is in this set."""
        payload = encode_claims(claims)
        token = key.sign_payload(payload, header)
        if any(key.public.thumbprint == public_key.thumbprint for public_key in self.keys):
            self._cache_payload(token, payload)
        return token

    def verify_payload(self, token: str) -> bytes:
        payload = self._payloads.get(token)
        if payload is None:
            payload = super().verify_payload(token)
            self._cache_payload(token, payload)
        return payload

    def _cache_payload(self, token: str, payload: bytes) -> None:
        if len(token) <= self.MAX_TOKEN_LENGTH:
            self._payloads[token] = payload
            if len(self._payloads) > self.MAX_TOKENS:
                self._payloads.popitem(last=False)
