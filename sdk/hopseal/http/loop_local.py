"""A cache for objects that work only on the event loop that first used them."""

import asyncio
from collections.abc import Callable


class LoopLocal[T]:
    """Creates one value for each event loop and key. An app may call `asyncio.run` many times."""

    def __init__(self, create_value: Callable[[], T]) -> None:
        self._create_value = create_value
        self._values_by_loop: dict[asyncio.AbstractEventLoop, dict[str, T]] = {}

    def get(self, key: str = "") -> T:
        """Return the running event loop's value for `key`, creating it on first use."""
        loop = asyncio.get_running_loop()
        values = self._values_by_loop.get(loop)
        if values is None:
            self._evict_closed_loops()
            values = self._values_by_loop[loop] = {}
        if key not in values:
            values[key] = self._create_value()
        return values[key]

    def pop_all(self) -> list[T]:
        """Remove and return the running event loop's values."""
        return list(self._values_by_loop.pop(asyncio.get_running_loop(), {}).values())

    def _evict_closed_loops(self) -> None:
        for loop in list(self._values_by_loop):
            if loop.is_closed():
                self._values_by_loop.pop(loop, None)
