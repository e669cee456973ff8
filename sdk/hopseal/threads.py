"""Calls from another thread's event loop, such as `asyncio.run` in a synchronous tool."""

import asyncio
import threading
from collections.abc import Awaitable, Callable

from hopseal.errors import HopsealError

START_TIMEOUT_SECONDS = 30


async def run_on_loop[T](loop: asyncio.AbstractEventLoop, operation: Callable[[], Awaitable[T]]) -> T:
    """Await `operation()` on `loop`, which owns the locks, timers and connections that it uses."""
    if asyncio.get_running_loop() is loop:
        return await operation()
    start_lock = threading.Lock()  # Acquired once: by the operation when it starts, or by the timeout.

    async def run_operation() -> T:
        if not start_lock.acquire(blocking=False):
            raise asyncio.CancelledError
        return await operation()

    future = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run_operation(), loop))
    try:
        await asyncio.wait([future], timeout=START_TIMEOUT_SECONDS)
        if start_lock.acquire(blocking=False):
            raise HopsealError(
                f"The agent's event loop was blocked for {START_TIMEOUT_SECONDS} s, so this call did not start. "
                "If it is waiting for this thread, run the function with asyncio.to_thread."
            )
        return await future
    finally:
        future.cancel()
