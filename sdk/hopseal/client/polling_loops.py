"""Restarts and retry delays for the background loops that poll the broker's feeds."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable

from hopseal.errors import BrokerError, BrokerUnavailable

BASE_BACKOFF_SECONDS = 0.2
# Retries during an outage cost the broker nothing, and must detect its recovery quickly. Rejections tend to persist.
MAX_OUTAGE_BACKOFF_SECONDS = 1
MAX_REJECTION_BACKOFF_SECONDS = 30


async def supervise_loop(run_loop: Callable[[], Awaitable[None]], log: logging.Logger) -> None:
    while True:
        try:
            await run_loop()
        except Exception:
            log.exception("The feed's task %s failed, and is restarted", run_loop.__name__)
        await asyncio.sleep(1)


def compute_backoff(error: Exception, failure_count: int) -> float:
    """Return an exponential delay, with jitter so that agents that failed together do not retry together."""
    max_delay = MAX_REJECTION_BACKOFF_SECONDS if isinstance(error, BrokerError) else MAX_OUTAGE_BACKOFF_SECONDS
    delay = min(BASE_BACKOFF_SECONDS * 2.0 ** min(failure_count, 16), max_delay) * random.uniform(0.5, 1)  # noqa: S311
    return delay + (error.retry_after if isinstance(error, BrokerUnavailable) else 0)
