"""Defers a cancellation until an operation has completed, or restores one that a library has replaced."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator


async def run_uncancellable[T](operation: Awaitable[T]) -> T:
    """Await `operation` to completion, then raise any cancellation. `operation` must enforce its own timeout."""
    future = asyncio.ensure_future(operation)
    cancellation: asyncio.CancelledError | None = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        operation_error = None if future.cancelled() else future.exception()
        raise cancellation from operation_error
    return future.result()


@contextlib.contextmanager
def preserve_cancellation() -> Iterator[None]:
    """Raise CancelledError if the task is cancelled during the block, however the block ends.

    When psycopg is cancelled, it waits for the statement in flight, and raises that statement's error instead.
    """
    task = asyncio.current_task()
    initial_count = task.cancelling() if task else 0
    try:
        yield
    except Exception:
        if task is None or task.cancelling() <= initial_count:
            raise
    if task and task.cancelling() > initial_count:
        raise asyncio.CancelledError
