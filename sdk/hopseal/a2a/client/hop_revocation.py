"""Revokes the hops that a delegation has used."""

import asyncio
import logging
import time

from hopseal.cancellation import run_uncancellable
from hopseal.client.dpop_auth import HopAuth
from hopseal.errors import HopsealError

log = logging.getLogger(__name__)

RETRY_INTERVAL_SECONDS = 2
RETRY_TIMEOUT_SECONDS = 600


async def revoke_hops(auth: HopAuth) -> None:
    await run_uncancellable(auth.revoke())


async def try_revoke_hops(auth: HopAuth, chain_id: str) -> None:
    """Log a failure, so that it does not mask the task's outcome. The hops stay in `auth.issued` for a retry."""
    try:
        await revoke_hops(auth)
    except HopsealError as error:
        log.warning("Could not revoke a hop in chain %s. %s", chain_id, error)


def start_revocation_retries(auth: HopAuth, chain_id: str) -> None:
    auth.revocation = auth.agent._start_background_task(_retry_revocation(auth, chain_id))


async def _retry_revocation(auth: HopAuth, chain_id: str) -> None:
    deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
    while auth.issued and time.monotonic() < deadline:
        await asyncio.sleep(RETRY_INTERVAL_SECONDS)
        await try_revoke_hops(auth, chain_id)
