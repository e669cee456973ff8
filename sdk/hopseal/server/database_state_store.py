"""The guards' state in a database table, shared by workers on several hosts."""

# Keeps annotations as strings, so that `inspect.signature` works without SQLAlchemy.
from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator

lazy from sqlalchemy import Column, Double, Executable, MetaData, String, Table, Text, exc, func, select
lazy from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from hopseal.cancellation import preserve_cancellation
from hopseal.server.state_store import OPEN_TASK_KIND, Owner, StateStore, StateUnavailable, Usage

PURGE_INTERVAL_SECONDS = 60
HEARTBEAT_TIMEOUT_SECONDS = 10
_WORKER_KIND = "worker"


class DatabaseStateStore(StateStore):
    """Stores an agent's guard state in a database table, so that workers on several hosts share it.

    Pass it as `memory` to `hopseal.Middleware`. The table is created on first use, and expired rows are purged.

    Args:
        engine: A SQLAlchemy async engine. The application remains responsible for disposing of it.
        table_name: The name of the table. Each agent needs its own.
    """

    max_context_id_length = 36  # The width of a2a-sdk's column.

    def __init__(self, engine: AsyncEngine, table_name: str = "hopseal_guards") -> None:
        self._engine = engine
        self._purge_lock = asyncio.Lock()
        self._purged_at = 0.0
        self._table = Table(
            table_name,
            MetaData(),
            Column("kind", String(16), primary_key=True),
            Column("key", String(128), primary_key=True),
            Column("value", Text),
            Column("until", Double, index=True),
        )
        self._expires_at = self._table.c.until

    async def claim(self, kind: str, key: str, value: str, expires_at: float, owner: Owner | None = None) -> bool:
        try:
            return await self._execute_write(
                self._table.insert().values(kind=kind, key=key, value=value, until=expires_at)
            )
        except exc.IntegrityError:
            expired = self._table.update().filter_by(kind=kind, key=key).where(self._expires_at < time.time())
            return await self._execute_write(expired.values(value=value, until=expires_at))

    async def put(self, kind: str, key: str, value: str, expires_at: float, owner: Owner | None = None) -> None:
        replace = self._table.update().filter_by(kind=kind, key=key).values(value=value, until=expires_at)
        while not (await self._execute_write(replace) or await self.claim(kind, key, value, expires_at)):
            continue

    async def get(self, kind: str, key: str) -> str | None:
        return (await self._read_entries(kind=kind, key=key)).get(key)

    async def list_entries(self, kind: str) -> dict[str, str]:
        return await self._read_entries(kind=kind)

    async def delete(self, kind: str, key: str) -> None:
        await self._execute_write(self._table.delete().filter_by(kind=kind, key=key))

    async def get_usage(self, owner: Owner) -> tuple[Usage, Usage]:
        """Count open tasks by their entries' JSON members. Stored bytes are not counted in this store."""
        open_tasks = select(func.count()).select_from(self._table).filter_by(kind=OPEN_TASK_KIND)
        members = ({"owner": owner.display_name}, {"calling_agent": owner.calling_agent})
        counts = [
            open_tasks.where(self._table.c.value.contains(json.dumps(member)[1:-1], autoescape=True)).scalar_subquery()
            for member in members
        ]
        async with self._begin_transaction() as connection:
            owner_count, agent_count = (await connection.execute(select(*counts))).one()
        return Usage(owner_count), Usage(agent_count)

    async def register_worker(self, worker_id: str) -> None:
        await self.put(_WORKER_KIND, worker_id, "", time.time() + HEARTBEAT_TIMEOUT_SECONDS)

    async def unregister_worker(self, worker_id: str) -> None:
        await self.delete(_WORKER_KIND, worker_id)

    async def list_workers(self) -> set[str]:
        return set(await self.list_entries(_WORKER_KIND))

    async def _read_entries(self, **filters: str) -> dict[str, str]:
        statement = self._table.select().filter_by(**filters).where(self._expires_at >= time.time())
        async with self._begin_transaction() as connection:
            return {row.key: row.value for row in await connection.execute(statement)}

    async def _execute_write(self, statement: Executable) -> bool:
        async with self._begin_transaction() as connection:
            return bool((await connection.execute(statement)).rowcount)

    @contextlib.asynccontextmanager
    async def _begin_transaction(self) -> AsyncIterator[AsyncConnection]:
        try:
            with preserve_cancellation():
                await self._create_table_and_purge()
                async with self._engine.begin() as connection:
                    yield connection
        except exc.IntegrityError:
            raise
        except (exc.SQLAlchemyError, OSError) as error:
            # SQLAlchemy's own message quotes the statement's parameters, which may hold tokens.
            error_name = type(getattr(error, "orig", error)).__name__
            raise StateUnavailable(f"The table {self._table.name} is unavailable: {error_name}.") from None

    async def _create_table_and_purge(self) -> None:
        async with self._purge_lock:
            now = time.time()
            if now - self._purged_at > PURGE_INTERVAL_SECONDS:
                with contextlib.suppress(exc.DBAPIError):  # Another worker may be creating it too.
                    async with self._engine.begin() as connection:
                        await connection.run_sync(self._table.create, checkfirst=True)
                async with self._engine.begin() as connection:
                    # The margin allows for differences between the workers' clocks.
                    await connection.execute(
                        self._table.delete().where(self._expires_at < now - PURGE_INTERVAL_SECONDS)
                    )
                self._purged_at = now
