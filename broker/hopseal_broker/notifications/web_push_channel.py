"""Web Push (RFC 8030), encrypted to the browser (RFC 8291) and signed with the broker's VAPID key (RFC 8292)."""

import asyncio
import base64
import json
import time
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import cast

import httpx
import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_pem_private_key
from sqlalchemy import Connection
lazy from pywebpush import WebPusher  # Imports aiohttp and requests, so it is first used off the event loop.

from hopseal.http.ssrf import NonPublicAddress
from hopseal.wire import urls
from hopseal.wire.jose import PrivateKey
from hopseal_broker.keys.encryption import Vault
from hopseal_broker.notifications import log_filters
from hopseal_broker.notifications.message import DeliveryFailed, Message, Outcome, PushRejected
from hopseal_broker.notifications.push_subscription import Subscription
from hopseal_broker.store.approvals import notification_queue

TIMEOUT_SECONDS = 10
_VAPID_KEY_PURPOSE = "vapid key"  # An HKDF input: changing it makes the stored key unreadable.
_SECONDS_PER_HOUR = 3600


def ensure_vapid_key(connection: Connection, vault: Vault) -> ec.EllipticCurvePrivateKey:
    """Loads or creates the VAPID key. Subscriptions are bound to it, so it never rotates."""
    ciphertext = notification_queue.ensure_vapid_key(
        connection, lambda: vault.encrypt(_VAPID_KEY_PURPOSE, PrivateKey.generate().to_pem())
    )
    key = load_pem_private_key(vault.decrypt(_VAPID_KEY_PURPOSE, ciphertext), password=None)
    return cast(ec.EllipticCurvePrivateKey, key)


class WebPushChannel:
    def __init__(self, key: ec.EllipticCurvePrivateKey, public_http: httpx.AsyncClient, *, issuer: str) -> None:
        self._key = jwt.Key.load(key, "ES256")
        self._http = public_http
        self._default_contact = urls.get_origin(issuer)
        point = key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
        self.public_key = base64.urlsafe_b64encode(point, padded=False).decode()
        # RFC 8292 §5: reusing a token lets the push service cache its verification.
        self._get_token = lru_cache(maxsize=64)(self._sign_token)

    def _sign_token(self, audience: str, contact: str, hour: int) -> str:
        return jwt.encode({"aud": audience, "sub": contact, "exp": (hour + 12) * _SECONDS_PER_HOUR}, self._key, "ES256")

    async def send(self, subscription: Subscription, message: Message, *, contact: str | None = None) -> Outcome:
        body = await asyncio.to_thread(_encrypt_payload, subscription, message)
        now = int(time.time())
        token = self._get_token(subscription.origin, contact or self._default_contact, now // _SECONDS_PER_HOUR)
        headers = {
            "Authorization": f"vapid t={token}, k={self.public_key}",
            "Content-Encoding": "aes128gcm",
            "Content-Type": "application/octet-stream",
            "TTL": str(max(0, message.expires_at - now)),
            "Urgency": "high",
        }
        try:
            with log_filters.suppress_httpx_logging():
                async with self._http.stream(
                    "POST", subscription.endpoint, content=body, headers=headers, timeout=TIMEOUT_SECONDS
                ) as response:
                    status = response.status_code  # The body is never read, so its size does not matter.
        except NonPublicAddress:
            raise DeliveryFailed("the endpoint's address is not public") from None
        if status in (404, 410):
            return Outcome.GONE
        if response.is_success:
            return Outcome.SENT
        description = f"the push service responded with HTTP {status}"
        if status in (401, 403):  # RFC 8292 §4.2. The broker's settings may be the cause, so the device is retained.
            raise PushRejected(f"{description}; check the clock, and set notify.contact to a public mailto: address")
        if response.is_client_error and status not in (408, 429):
            raise PushRejected(description)
        raise DeliveryFailed(
            description, retry_after=parse_retry_after(response.headers.get("Retry-After", ""), time.time())
        )


def parse_retry_after(value: str, now: float) -> float:
    """Seconds to wait (RFC 8030 §8.4, RFC 9110 §10.2.3), at most a day. An invalid `value` gives 0."""
    if value.isascii() and value.isdigit():
        return min(float(value), 24 * _SECONDS_PER_HOUR)
    try:
        retry_at = parsedate_to_datetime(value)
        delay = retry_at.replace(tzinfo=retry_at.tzinfo or UTC).timestamp() - now
    except ValueError, OverflowError:
        return 0
    return min(max(delay, 0), 24 * _SECONDS_PER_HOUR)


def _encrypt_payload(subscription: Subscription, message: Message) -> bytes:
    keys = {"p256dh": subscription.p256dh, "auth": subscription.auth}
    payload = json.dumps({"title": message.title, "url": message.url}).encode()
    return bytes(WebPusher({"endpoint": subscription.endpoint, "keys": keys}).encode(payload)["body"])
