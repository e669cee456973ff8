"""Connections to a SQLite file."""

import os
import sqlite3
import time
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Engine, create_engine, event

from hopseal_broker.store import migrations
from hopseal_broker.store.engine import backup_marker


def build_engine(path: Path, *, read_only: bool, lock_timeout_seconds: float, **options: Any) -> Engine:
    # With isolation_level None the driver begins no transactions itself; `Database.begin_transaction` does.
    arguments = {"isolation_level": None, "timeout": lock_timeout_seconds}
    if read_only:
        query = {"uri": "true", "mode": "ro"}
        if _is_immutable(path.resolve()):
            query["immutable"] = "1"
        url = URL.create("sqlite", database=path.absolute().as_uri(), query=query)
        return create_engine(url, connect_args=arguments, **options)
    engine = create_engine(URL.create("sqlite", database=str(path)), connect_args=arguments, **options)
    event.listen(engine, "connect", partial(_configure_writer, lock_timeout_seconds))
    return engine


def _is_immutable(path: Path) -> bool:
    """A WAL database on read-only media opens only as immutable: https://sqlite.org/wal.html#readonly."""
    has_journal = any(Path(f"{path}{suffix}").exists() for suffix in ("-wal", "-journal"))
    return not has_journal and not os.access(path.parent, os.W_OK)


def _configure_writer(lock_timeout_seconds: float, connection: sqlite3.Connection, _record: object) -> None:
    # First, because the switch to WAL already modifies the file.
    tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'")
    migrations.reject_foreign_tables({name for (name,) in tables})
    # On macOS, fsync leaves data in the drive's cache: https://sqlite.org/pragma.html#pragma_fullfsync.
    connection.execute("PRAGMA fullfsync = ON")
    # SQLite does not wait for the lock that a switch to WAL takes, and workers may start together.
    deadline = time.monotonic() + lock_timeout_seconds
    while True:
        try:
            backup_marker.mark_if_backup(connection)
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    connection.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = FAST")
    # Replay keys are random, so each dirties its own page. A longer WAL merges more page writes per checkpoint.
    connection.executescript("PRAGMA cache_size = -16000; PRAGMA wal_autocheckpoint = 4000")
