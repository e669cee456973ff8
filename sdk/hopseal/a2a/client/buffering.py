"""Detects a proxy that buffers a callee's event stream."""

import asyncio
from collections.abc import AsyncIterator

from a2a.types import StreamResponse

from hopseal.errors import DelegationFailed

STALL_TIMEOUT_SECONDS = 2


class StreamBuffered(DelegationFailed):
    """The stream stalled where the callee would not have paused, so its later events may be delayed too."""

    def __init__(self) -> None:
        super().__init__(f"The callee's event stream stalled for {STALL_TIMEOUT_SECONDS} s before the end of an event.")


async def detect_stalled_event(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yield `chunks`. Raises StreamBuffered if they stall inside an event, which indicates a buffering proxy.

    They may stall inside a comment: a callee pads its events with one to flush such a proxy's buffer.
    """
    partial_block = b""  # The bytes after the last blank line.
    while True:
        is_inside_event = partial_block[:1] not in (b"", b":")
        try:
            async with asyncio.timeout(STALL_TIMEOUT_SECONDS if is_inside_event else None):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise StreamBuffered from None
        if chunk is None:
            return
        received = (partial_block + chunk).replace(b"\r\n", b"\n")
        partial_block = received.rpartition(b"\n\n")[2].lstrip(b"\r\n")
        # The first bytes identify a comment, and the last may begin a blank line. The rest is not needed.
        partial_block = partial_block[:2] + partial_block[2:][-3:]
        yield chunk


async def read_first_event(events: AsyncIterator[StreamResponse]) -> StreamResponse | None:
    """A subscription starts with the task's current state (A2A §3.1.6), so only a proxy delays its first event."""
    try:
        return await read_event(events, STALL_TIMEOUT_SECONDS)
    except TimeoutError:
        raise StreamBuffered from None


async def read_event(events: AsyncIterator[StreamResponse], timeout: float) -> StreamResponse | None:
    async with asyncio.timeout(timeout):
        return await anext(events, None)
