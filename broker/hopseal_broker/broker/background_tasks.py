"""The loops that each worker runs until shutdown."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager

from hopseal_broker.broker.services import Services
from hopseal_broker.config import Config
from hopseal_broker.notifications.dispatcher import Dispatcher
from hopseal_broker.store.engine import change_events
from hopseal_broker.store.engine.database import DatabaseUnavailable
from hopseal_broker.store.oauth import signing_keys

log = logging.getLogger(__name__)

KEY_CHECK_INTERVAL_SECONDS = 60
KEY_CHECK_RETRY_SECONDS = 1
PURGE_INTERVAL_SECONDS = 30


class BackgroundTasks:
    """Starts, monitors and cancels the background tasks.

    Attributes:
        config: The most recently loaded config. The tasks outlive a reload, so they read it on each iteration.
    """

    def __init__(self, services: Services, config: Config) -> None:
        self.config = config
        self._services = services
        self._dispatcher = Dispatcher(lambda: self.config, services.store, services.vault, services.web_push)
        self._tasks: list[asyncio.Task[None]] = []

    def start_task(self, coroutine: Coroutine[None, None, None], *, name: str) -> asyncio.Task[None]:
        """Runs `coroutine` until shutdown. If it ends earlier, the liveness check fails."""
        task = asyncio.create_task(coroutine, name=name)
        task.add_done_callback(_log_task_failure)
        self._tasks.append(task)
        return task

    def has_stopped_task(self) -> bool:
        return any(task.done() for task in self._tasks)

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Starts the built-in tasks. When the block exits, cancels every task and waits for it."""
        self.start_task(self._services.store.run_event_loop(), name="change_events")
        self.start_task(self._services.pins.run_refresh_loop(), name="card_pin_refresh")
        self.start_task(self._services.error_recorder.run_flush_loop(), name="error_flush")
        self.start_task(self._run_purge_loop(), name="purge")
        self.start_task(self._run_key_rotation_loop(), name="key_rotation")
        self.start_task(self._dispatcher.run(), name="notifications")
        try:
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    async def rotate_keys(self) -> None:
        """Applies the rotation schedule to the stored signing keys, and loads them."""
        keys = self._services.keys
        store = self._services.store
        stored_keys = await store.write(
            signing_keys.rotate_on_schedule, keys.generate_key, store.clock, days=self.config.key_rotation_days
        )
        keys.load(stored_keys)

    async def purge_expired_rows(self) -> None:
        await self._services.store.purge_expired_rows(hop_days=self.config.hop_days)

    async def _run_key_rotation_loop(self) -> None:
        keys = self._services.keys
        watchers = self._services.store.watchers
        with watchers.watch(change_events.KEYS_TOPIC) as watch:
            while True:
                previous_version = keys.version
                delay_seconds = KEY_CHECK_INTERVAL_SECONDS
                try:
                    await self.rotate_keys()
                except DatabaseUnavailable as error:
                    log.warning("Could not check the signing keys: %s", error)
                    delay_seconds = KEY_CHECK_RETRY_SECONDS
                if keys.version != previous_version:
                    watchers.wake(change_events.KEYS_LOADED_TOPIC)
                await watch.wait(delay_seconds)

    async def _run_purge_loop(self) -> None:
        while True:
            await asyncio.sleep(PURGE_INTERVAL_SECONDS)
            try:
                await self.purge_expired_rows()
            except DatabaseUnavailable as error:
                log.warning("Could not purge expired rows: %s", error)


def _log_task_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        log.error("Background task %s stopped; /health/live now fails.", task.get_name(), exc_info=task.exception())
