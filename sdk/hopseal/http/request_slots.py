"""Limits concurrent short requests to one server, so that a burst cannot exhaust file descriptors.

httpx's own limit is not used: its pool takes quadratic time in the length of its queue, and a request in that queue
is already signed, so its proof could expire there.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, override

import httpx

MAX_CONCURRENT_REQUESTS = 64
QUEUE_TIMEOUT_SECONDS = 60


class RequestSlots:
    def __init__(self) -> None:
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)

    @contextlib.asynccontextmanager
    async def reserve_slot(self) -> AsyncIterator[None]:
        """Hold a slot during the block. Raise httpx.PoolTimeout if none is free within QUEUE_TIMEOUT_SECONDS."""
        try:
            async with asyncio.timeout(QUEUE_TIMEOUT_SECONDS if self._semaphore.locked() else None):
                await self._semaphore.acquire()
        except TimeoutError:
            raise httpx.PoolTimeout(f"no request slot was free within {QUEUE_TIMEOUT_SECONDS} s") from None
        try:
            yield
        finally:
            self._semaphore.release()


class SlotLimitedClient(httpx.AsyncClient):
    """Holds one of `slots` for each request, from before its auth flow until its body is read.

    A streamed request outlives `send`, so its caller uses `reserve_stream_slot`.
    """

    slots: RequestSlots | None = None

    @override
    async def send(self, request: httpx.Request, *, stream: bool = False, **options: Any) -> httpx.Response:
        if stream or self.slots is None:
            return await super().send(request, stream=stream, **options)
        async with self.slots.reserve_slot():
            return await super().send(request, **options)


def reserve_stream_slot(http_client: httpx.AsyncClient) -> contextlib.AbstractAsyncContextManager[None]:
    """Hold one of the slots of `http_client`, if it has any, for a short request whose response is streamed."""
    if isinstance(http_client, SlotLimitedClient) and http_client.slots:
        return http_client.slots.reserve_slot()
    return contextlib.nullcontext()
