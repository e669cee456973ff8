"""A cache of another server's public keys."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

from hopseal.http.responses import FetchError
from hopseal.wire.jose import Claims, KeySet, PublicKey, UnknownKey

log = logging.getLogger(__name__)


class RemoteKeySet:
    """A cached JWKS. `fetch_jwks` returns the document or raises FetchError."""

    FRESH_SECONDS = 300
    STALE_SECONDS = 3600  # How long cached keys remain usable during an outage.
    COOLDOWN_SECONDS = 5  # Anyone can send unknown key IDs, so the fetches that they trigger are rate limited.

    def __init__(self, fetch_jwks: Callable[[], Awaitable[dict[str, Any]]]) -> None:
        self._fetch_jwks = fetch_jwks
        self._keys = KeySet(())
        self._fetched_at = -math.inf
        self._forced_at = -math.inf
        self._failed_at = -math.inf
        self._last_error = ""
        self._lock = asyncio.Lock()

    async def get_keys(self) -> KeySet:
        """Return the keys, after refetching them as for an unknown `kid`. Raise FetchError if they are stale."""
        await self._refresh_keys(self._fetched_at, is_forced=bool(self._keys.keys))
        self._require_usable_keys()
        return self._keys

    async def verify(self, token: str) -> Claims:
        """Return the claims of `token`. Raise InvalidToken, or FetchError if the keys are stale."""
        fetched_at = self._fetched_at
        if time.time() - fetched_at > self.FRESH_SECONDS:
            await self._refresh_keys(fetched_at, is_forced=False)
        self._require_usable_keys()
        try:
            return self._keys.verify(token)
        except UnknownKey:
            await self._refresh_keys(fetched_at, is_forced=True)
            return self._keys.verify(token)

    def _require_usable_keys(self) -> None:
        if time.time() - self._fetched_at > self.STALE_SECONDS:
            raise FetchError(self._last_error)

    async def _refresh_keys(self, fetched_at: float, *, is_forced: bool) -> None:
        """Fetch the keys, unless another task has done so since `fetched_at` or a cooldown applies."""
        async with self._lock:
            now = time.time()
            # With an empty cache every verification fails, so retry sooner.
            retry_after = self.COOLDOWN_SECONDS if self._keys.keys else 0.5
            if self._fetched_at != fetched_at or now - self._failed_at < retry_after:
                return
            if is_forced:
                if now - self._forced_at < self.COOLDOWN_SECONDS:
                    return
                self._forced_at = now
            try:
                self._keys = _parse_usable_keys(await self._fetch_jwks())
                self._fetched_at = now
            except FetchError as error:
                self._last_error = str(error)
                self._failed_at = time.time()
                log.warning("Could not refresh keys: %s", error)


def _parse_usable_keys(jwks: dict[str, Any]) -> KeySet:
    if not isinstance(jwks.get("keys"), list):
        raise FetchError("the JWKS has no list of keys")
    keys = []
    for jwk in jwks["keys"]:
        with contextlib.suppress(ValueError):  # RFC 7517 §5: unsupported keys are ignored.
            keys.append(PublicKey(jwk))
    return KeySet(keys)
