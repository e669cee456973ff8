"""Waits for the user's decision on one approval, and collects its approval token."""

import asyncio
import time

from hopseal.client.broker_client import BrokerClient
from hopseal.errors import BrokerError
from hopseal.wire import constants

LONG_POLL_SECONDS = 25
# Only a poll detects that the config no longer allows the approval's path. The feed reports every other outcome.
CHECK_INTERVAL_SECONDS = 600


async def wait_for_decision(
    broker: BrokerClient, *, request_id: str, approval_id: str, expires_at: float, poll_interval: float
) -> str:
    """Return the approval token for the auth_req_id `request_id`, once the user has approved.

    Raises:
        BrokerError: The approval was denied or cancelled, or has expired.
        BrokerUnavailable: A poll failed. It may have consumed `request_id`, so a retry needs a new one.
    """
    next_poll_at = 0.0
    # A quick decision is fastest over a long poll, but each one holds a connection.
    if broker.decision_poll_slots.acquire(blocking=False):
        try:
            next_poll_at = time.monotonic() + poll_interval
            if token := await _poll_token(broker, request_id, wait_seconds=LONG_POLL_SECONDS):
                return token
        finally:
            broker.decision_poll_slots.release()
    while True:
        await broker.approval_feeds.get().wait_for_change(
            [approval_id], expires_at=expires_at, check_interval=CHECK_INTERVAL_SECONDS
        )
        await asyncio.sleep(max(next_poll_at - time.monotonic(), 0))
        next_poll_at = time.monotonic() + poll_interval
        if token := await _poll_token(broker, request_id, wait_seconds=0):
            return token


async def _poll_token(broker: BrokerClient, request_id: str, *, wait_seconds: int) -> str | None:
    """Return None if the approval is still pending."""
    form = {"grant_type": constants.CIBA, "auth_req_id": request_id}
    try:
        # Even a 503 may have consumed the auth_req_id, so there is no retry.
        response = await broker.post("token_endpoint", form, wait=wait_seconds, delays=())
    except BrokerError as error:
        # The broker sends slow_down with status 429, which BrokerClient raises as BrokerUnavailable.
        if error.code != "authorization_pending":
            raise
        return None
    return str(response["access_token"])
