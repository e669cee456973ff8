"""The guards' state in the agent's state file: the default."""

import contextlib
import sqlite3
import time
from pathlib import Path

from hopseal.server.state_file import ROW_OVERHEAD_BYTES, StateFile, create_private_file, is_busy_error
from hopseal.server.state_store import NEVER_EXPIRES, Owner, StateStore, Usage

_WORKER_KIND = "worker"
_UPSERT = """
    INSERT INTO guards (kind, key, expires_at, owner, calling_agent, size, value) VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (kind, key) DO UPDATE SET expires_at = excluded.expires_at, owner = excluded.owner,
        calling_agent = excluded.calling_agent, size = excluded.size, value = excluded.value
    WHERE expires_at < ? RETURNING 1"""


class FileStateStore(StateStore):
    """A worker is alive while it holds its lock file.

    The operating system releases the lock when the process dies, so a crash is detected at once, and a worker whose
    event loop is blocked, or whose host was suspended, is not mistaken for a dead one.
    """

    def __init__(self, file: StateFile) -> None:
        self._file = file
        self.created_at = file.created_at
        self.nonce = file.nonce
        self._worker_locks: dict[str, sqlite3.Connection] = {}

    async def claim(self, kind: str, key: str, value: str, expires_at: float, owner: Owner | None = None) -> bool:
        return await self._upsert(kind, key, value, expires_at, owner, replace_before=time.time())

    async def put(self, kind: str, key: str, value: str, expires_at: float, owner: Owner | None = None) -> None:
        await self._upsert(kind, key, value, expires_at, owner, replace_before=float("inf"))

    async def get(self, kind: str, key: str) -> str | None:
        statement = "SELECT value FROM guards WHERE kind = ? AND key = ? AND expires_at >= ?"
        rows = await self._file.read(statement, (kind, key, time.time()))
        return rows[0][0] if rows else None

    async def list_entries(self, kind: str) -> dict[str, str]:
        # The unary + stops SQLite from choosing the expiry index.
        statement = "SELECT key, value FROM guards WHERE kind = ? AND +expires_at >= ?"
        return dict(await self._file.read(statement, (kind, time.time())))

    async def delete(self, kind: str, key: str) -> None:
        await self._file.write("DELETE FROM guards WHERE kind = ? AND key = ?", (kind, key))

    async def get_usage(self, owner: Owner) -> tuple[Usage, Usage]:
        rows = await self._file.read(
            """SELECT kind, open_tasks, stored_bytes FROM usage
            WHERE (kind = 'owner' AND name = ?) OR (kind = 'agent' AND name = ?)""",
            (owner.display_name, owner.calling_agent),
        )
        usage = {kind: Usage(open_tasks, stored_bytes) for kind, open_tasks, stored_bytes in rows}
        return usage.get("owner", Usage()), usage.get("agent", Usage())

    async def register_worker(self, worker_id: str) -> None:
        self._file.schedule_maintenance()  # An idle agent also purges what has expired.
        if worker_id in self._worker_locks:
            return
        lock_path = self._get_lock_path(worker_id)
        create_private_file(lock_path)
        # SQLite's locks are portable, and also hold between two connections of one process.
        lock = sqlite3.connect(lock_path, autocommit=True, check_same_thread=False)
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        self._worker_locks[worker_id] = lock
        try:
            await self.put(_WORKER_KIND, worker_id, "", NEVER_EXPIRES)
        except BaseException:
            self._worker_locks.pop(worker_id).close()
            raise

    async def unregister_worker(self, worker_id: str) -> None:
        if lock := self._worker_locks.pop(worker_id, None):
            lock.close()
        self._get_lock_path(worker_id).unlink(missing_ok=True)
        await self.delete(_WORKER_KIND, worker_id)

    async def list_workers(self) -> set[str]:
        registered = set(await self.list_entries(_WORKER_KIND))
        alive = {worker_id for worker_id in registered if worker_id in self._worker_locks or self._is_locked(worker_id)}
        for worker_id in registered - alive:
            await self.unregister_worker(worker_id)
        return alive

    async def _upsert(
        self, kind: str, key: str, value: str, expires_at: float, owner: Owner | None, *, replace_before: float
    ) -> bool:
        owner_columns = (owner.display_name, owner.calling_agent) if owner else ("", "")
        size = len(value) + ROW_OVERHEAD_BYTES
        parameters = (kind, key, expires_at, *owner_columns, size, value, replace_before)
        written_rows = await self._file.write(_UPSERT, parameters, size=size)
        return bool(written_rows)

    def _is_locked(self, worker_id: str) -> bool:
        lock_path = self._get_lock_path(worker_id)
        if not lock_path.exists():
            return False
        try:
            with contextlib.closing(sqlite3.connect(f"{lock_path.as_uri()}?mode=ro", uri=True, timeout=0)) as probe:
                probe.execute("SELECT 1 FROM sqlite_master")
        except sqlite3.OperationalError as error:
            if is_busy_error(error):
                return True
            if lock_path.exists():  # Otherwise another worker has just deleted it.
                raise
        return False

    def _get_lock_path(self, worker_id: str) -> Path:
        return self._file.path.with_suffix(f".{worker_id}.lock")
