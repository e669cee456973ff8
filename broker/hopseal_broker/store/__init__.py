"""Storage. The subpackages define queries and transaction functions, and `Store` runs them off the event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Concatenate, cast

from sqlalchemy import Connection

from hopseal_broker.store.engine import change_events
from hopseal_broker.store.engine.database import READER_THREAD_COUNT, Database, DatabaseUnavailable
from hopseal_broker.store.engine.group_commit import GroupCommit, TransactionFunction
from hopseal_broker.store.maintenance import retention
from hopseal_broker.store.maintenance.clock import TrustedClock
from hopseal_broker.store.oauth.tokens import CommitEntry

EVENT_POLL_SECONDS = 0.05
NOTIFIED_POLL_SECONDS = 0.5  # On PostgreSQL, for when a notification is missed.
PROBE_SECONDS = 1


class Store:
    """Runs queries in a thread pool and writes in the group commit. Both raise DatabaseUnavailable in an outage."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.clock = TrustedClock()
        self.watchers = change_events.Watchers()
        self._poll_signal = change_events.Watch()
        self._group_commit = GroupCommit(database, after_exclusive_commit=self._poll_signal.wake)
        self._readers = ThreadPoolExecutor(READER_THREAD_COUNT, thread_name_prefix="hopseal-read")
        self._probe: asyncio.Future[None] | None = None
        self._probe_expires_at = 0.0

    async def read[**P, T](
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Returns `query(connection, *args, **kwargs)`."""

        def run_query() -> T:
            with self.database.open_connection() as connection:
                return query(connection, *args, **kwargs)

        return await asyncio.get_running_loop().run_in_executor(self._readers, run_query)

    async def write[**P, T](
        self, function: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Returns `function(connection, *args, **kwargs)` once it is durable. If it raises, it is rolled back."""
        result = await self._group_commit.submit(None, lambda connection: function(connection, *args, **kwargs))
        return cast(T, result)

    async def record(self, entry: CommitEntry, function: TransactionFunction | None = None) -> Any:
        """Commits `entry` and `function` together, and returns the result of `function`.

        Raises:
            OAuthError: `entry` has a replayed credential, a revoked source or a disabled agent. `function` did not run.
        """
        return await self._group_commit.submit(entry, function)

    async def require_writable(self) -> None:
        """Raises DatabaseUnavailable if a probe write fails. Unauthenticated callers share one per `PROBE_SECONDS`."""
        if self._probe is None or (self._probe.done() and time.monotonic() > self._probe_expires_at):
            self._probe_expires_at = time.monotonic() + PROBE_SECONDS
            self._probe = self._group_commit.submit(None, partial(change_events.write_probe_event, now=time.time()))
        await asyncio.shield(self._probe)

    async def run_event_loop(self) -> None:
        """Delivers change events to `watchers`: this worker's immediately, and others' on NOTIFY or the next poll."""
        async with asyncio.TaskGroup() as group:
            # LISTEN belongs to a server session, which a pooler shares between its clients.
            can_listen = not (self.database.is_sqlite or self.database.is_pooled)
            if can_listen:
                group.create_task(
                    change_events.listen_for_notifications(self.database.connection_parameters, self._poll_signal)
                )
            last_seq = 0
            may_have_missed_events = False
            timeline = self.database.timeline
            while True:
                await self._poll_signal.wait(NOTIFIED_POLL_SECONDS if can_listen else EVENT_POLL_SECONDS)
                if timeline != self.database.timeline:  # A promoted standby may reuse sequence numbers.
                    timeline = self.database.timeline
                    last_seq = 0
                    may_have_missed_events = True
                try:
                    events = await self.read(change_events.list_events_after, last_seq)
                except DatabaseUnavailable:  # Events may be purged during the outage, or lost in a restore.
                    last_seq = 0
                    may_have_missed_events = True
                    continue
                for seq, topic in events:
                    self.watchers.wake(topic)
                    last_seq = seq
                if may_have_missed_events:
                    self.watchers.wake_all()
                    may_have_missed_events = False

    async def purge_expired_rows(self, *, hop_days: int) -> None:
        """Deletes in small batches, so that no token request waits long for the write lock."""
        now = (await self.write(self.clock.read_time)).timestamp
        await self.write(retention.delete_expired_rows, now=now)
        cursor: str | None = ""
        while cursor is not None:
            cursor = await self.write(retention.delete_expired_replay_keys, after=cursor, now=now)
        while await self.write(retention.delete_old_history, before=now - hop_days * 86400):
            pass

    async def close(self) -> None:
        await self._group_commit.close()
        self._readers.shutdown()
        self.database.engine.dispose()
