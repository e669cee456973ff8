"""Group commit: writes that arrive during one commit share the next transaction, and so one fsync."""

import asyncio
import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from sqlalchemy import Connection

from hopseal_broker.store.engine.database import OUTAGE_ERRORS, Database
from hopseal_broker.store.oauth import tokens
from hopseal_broker.store.oauth.tokens import CommitEntry

MAX_BATCH_SIZE = 256

TransactionFunction = Callable[[Connection], Any]


class _PendingWrite(NamedTuple):
    entry: CommitEntry | None
    function: TransactionFunction | None
    future: asyncio.Future[Any]


class GroupCommit:
    def __init__(self, database: Database, *, after_exclusive_commit: Callable[[], None]) -> None:
        self._database = database
        self._after_exclusive_commit = after_exclusive_commit
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="hopseal-commit")
        self._queue: list[_PendingWrite] = []
        self._drain_task: asyncio.Task[None] | None = None

    def submit(self, entry: CommitEntry | None, function: TransactionFunction | None) -> asyncio.Future[Any]:
        """Queues `entry` and `function`, which runs unless `entry` is rejected.

        The returned future completes when the commit is durable or has failed.
        """
        future = asyncio.get_running_loop().create_future()
        self._queue.append(_PendingWrite(entry, function, future))
        if self._drain_task is None or self._drain_task.done():
            self._drain_task = asyncio.create_task(self._drain(), context=contextvars.Context())
        return future

    async def close(self) -> None:
        if self._drain_task:
            await self._drain_task
        self._executor.shutdown()

    async def _drain(self) -> None:
        while self._queue:
            batch = self._queue[:MAX_BATCH_SIZE]
            self._queue = self._queue[MAX_BATCH_SIZE:]
            has_functions = any(write.function for write in batch)
            try:
                outcomes = await asyncio.get_running_loop().run_in_executor(
                    self._executor, self._commit, batch, has_functions
                )
            except Exception as error:
                outcomes = [error] * len(batch)
            for (_, _, future), outcome in zip(batch, outcomes, strict=True):
                if future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)
            if has_functions:
                self._after_exclusive_commit()

    def _commit(self, batch: Sequence[_PendingWrite], has_functions: bool) -> list[Any]:
        """Returns the result or the exception of each write in `batch`."""
        outcomes: list[Any] = []
        with self._database.begin_transaction(exclusive=has_functions) as connection:
            entry_errors = iter(tokens.record_entries(connection, [write.entry for write in batch if write.entry]))
            for entry, function, _ in batch:
                outcome = next(entry_errors) if entry else None
                if outcome is None and function:
                    outcome = _run_in_savepoint(connection, function)
                outcomes.append(outcome)
        return outcomes


def _run_in_savepoint(connection: Connection, function: TransactionFunction) -> Any:
    """Returns the result of `function`, or its exception after rolling back only its own writes."""
    try:
        with connection.begin_nested():
            return function(connection)
    except OUTAGE_ERRORS:
        raise
    except Exception as error:
        return error
