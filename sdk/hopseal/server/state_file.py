"""The SQLite file that holds one agent's state, shared by its workers on one host."""

import asyncio
import contextlib
import hashlib
import logging
import os
import re
import secrets
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hopseal.cancellation import run_uncancellable
from hopseal.client.agent import Agent
from hopseal.server.state_schema import EXPIRING_TABLES, migrate_schema
from hopseal.server.state_store import StateUnavailable

log = logging.getLogger(__name__)

ROW_OVERHEAD_BYTES = 256  # Added to each row's size in the quotas, for its keys and index entries.
LARGE_WRITE_BYTES = 256 * 1024
LOCK_TIMEOUT_SECONDS = 10
MAINTENANCE_SECONDS = 1
PURGE_BATCH_ROWS = 200
MAX_WAL_PAGES = 4000
# A proof that has expired must stay rejected if the clock is then corrected backwards.
PURGE_MARGIN_SECONDS = 60

Row = tuple[Any, ...]


def get_default_state_directory() -> Path:
    """Return the platform's per-user state directory. Raises RuntimeError if the user has no home directory."""
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local", "hopseal")
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Application Support" / "hopseal"
    state_home = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not state_home.is_absolute():  # The XDG specification ignores a relative path.
        state_home = Path.home() / ".local" / "state"
    return state_home / "hopseal"


def build_state_file_name(agent: Agent) -> str:
    identity_digest = hashlib.sha256(f"{agent.issuer} {agent.id}".encode()).hexdigest()
    sanitized_id = re.sub("[^A-Za-z0-9_-]", "_", agent.id)[:64]
    return f"{sanitized_id}-{identity_digest[:16]}.sqlite3"


class StateFile:
    """Runs each statement as its own transaction.

    A commit appends to the write-ahead log without a sync, so it survives the death of the process, and is short enough
    to run on the event loop. Whatever may block runs on a thread: a large write, a wait for another worker's lock, and
    the checkpoint that syncs the log once a second.
    """

    def __init__(self, agent: Agent) -> None:
        """Create or migrate the file. No connection stays open, so a server may fork its workers afterwards."""
        location = "the user's state directory"
        try:
            directory = (agent.state_directory or get_default_state_directory()).expanduser().absolute()
            self.path = directory / build_state_file_name(agent)
            location = str(self.path)
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.created_at, self.nonce = _initialize_file(self.path, agent._started_at)
        except (OSError, RuntimeError, sqlite3.Error) as error:
            raise StateUnavailable(
                f"Cannot store the agent's state in {location}: {error}. "
                "Set HOPSEAL_STATE_DIR, or Agent(state_directory=), to a writable directory on a local disk."
            ) from None
        self._thread_state = threading.local()
        self._thread_pool = ThreadPoolExecutor(1, thread_name_prefix="hopseal-state")
        self._maintenance_due_at = 0.0

    async def read(self, statement: str, parameters: Sequence[object] = ()) -> list[Row]:
        return await self.run(lambda connection: connection.execute(statement, parameters).fetchall())

    async def write(self, statement: str, parameters: Sequence[object] = (), *, size: int = 0) -> list[Row]:
        """Commit one statement whose parameters hold about `size` bytes, and return its RETURNING rows."""
        self.schedule_maintenance()
        return await self.run(
            lambda connection: connection.execute(statement, parameters).fetchall(), is_slow=size > LARGE_WRITE_BYTES
        )

    async def run[T](self, operation: Callable[[sqlite3.Connection], T], *, is_slow: bool = False) -> T:
        """Call `operation`, which must be safe to repeat after SQLITE_BUSY. Raises StateUnavailable."""
        try:
            if not is_slow:
                try:
                    return operation(self._get_connection(lock_timeout=0))
                except sqlite3.OperationalError as error:
                    if not is_busy_error(error):
                        raise
            # A cancelled write must not commit after a later write to the same row.
            return await run_uncancellable(
                asyncio.wrap_future(self._thread_pool.submit(self._run_on_thread, operation))
            )
        except sqlite3.Error as error:
            raise StateUnavailable(f"The state file {self.path} is unavailable: {error}.") from None

    def schedule_maintenance(self) -> None:
        """Purge expired rows and sync the log within MAINTENANCE_SECONDS."""
        now = time.monotonic()
        if now >= self._maintenance_due_at:
            self._maintenance_due_at = now + MAINTENANCE_SECONDS
            asyncio.get_running_loop().call_later(MAINTENANCE_SECONDS, self._thread_pool.submit, self._run_maintenance)

    def _run_maintenance(self) -> None:
        try:
            if self._run_on_thread(_purge_and_checkpoint):
                self._thread_pool.submit(self._run_maintenance)  # Queued after any pending write.
        except sqlite3.Error as error:
            log.warning("Could not purge or checkpoint the state file %s: %s", self.path, error)

    def _run_on_thread[T](self, operation: Callable[[sqlite3.Connection], T]) -> T:
        return operation(self._get_connection(lock_timeout=LOCK_TIMEOUT_SECONDS))

    def _get_connection(self, *, lock_timeout: float) -> sqlite3.Connection:
        connection: sqlite3.Connection | None = getattr(self._thread_state, "connection", None)
        if connection is None:
            connection = _connect(self.path, lock_timeout)
            weakref.finalize(self, connection.close)
            connection.executescript(
                "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0; PRAGMA secure_delete = FAST;"
                "PRAGMA journal_size_limit = 33554432; PRAGMA checkpoint_fullfsync = ON"
            )
            self._thread_state.connection = connection
        return connection


def is_busy_error(error: sqlite3.Error) -> bool:
    return error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY  # The low byte is the primary result code.


def create_private_file(path: Path) -> None:
    """Never open an existing file: closing any descriptor releases every POSIX lock that this process holds on it."""
    with contextlib.suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
    path.chmod(0o600)


def _connect(path: Path, lock_timeout: float) -> sqlite3.Connection:
    # With mode=rw, a deleted file is an error and not a new, empty state.
    uri = f"{path.as_uri()}?mode=rw"
    return sqlite3.connect(uri, uri=True, timeout=lock_timeout, autocommit=True, check_same_thread=False)


def _initialize_file(path: Path, created_at: int) -> tuple[int, str]:
    create_private_file(path)
    with contextlib.closing(_connect(path, LOCK_TIMEOUT_SECONDS)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        migrate_schema(connection)
        connection.execute(
            "INSERT INTO origin SELECT ?, ? WHERE NOT EXISTS (SELECT 1 FROM origin)",
            (created_at, secrets.token_urlsafe(16)),
        )
        origin: tuple[int, str] = connection.execute("SELECT created_at, nonce FROM origin").fetchone()
        connection.execute("COMMIT")
        _enable_write_ahead_log(connection)
    return origin


def _enable_write_ahead_log(connection: sqlite3.Connection) -> None:
    # SQLite does not wait for the lock that this pragma takes, and workers start together.
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if not is_busy_error(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def _purge_and_checkpoint(connection: sqlite3.Connection) -> bool:
    """Return True if expired rows may remain."""
    expired_before = time.time() - PURGE_MARGIN_SECONDS
    has_more = False
    for table in EXPIRING_TABLES:
        expired_rows = f"SELECT rowid FROM {table} WHERE expires_at < ? LIMIT {PURGE_BATCH_ROWS}"  # noqa: S608
        deletion = connection.execute(f"DELETE FROM {table} WHERE rowid IN ({expired_rows})", (expired_before,))  # noqa: S608
        has_more |= deletion.rowcount == PURGE_BATCH_ROWS
        if deletion.rowcount:
            connection.execute("DELETE FROM usage WHERE stored_bytes = 0")
    _, wal_pages, _ = connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
    if wal_pages > MAX_WAL_PAGES:  # Under constant writes, only a blocking checkpoint lets the log start again.
        connection.execute("PRAGMA wal_checkpoint(RESTART)")
    return has_more
