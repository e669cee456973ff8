"""Copying and replacing SQLite database files."""

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hopseal_broker.errors import OperatorError
from hopseal_broker.store.engine import backup_marker
from hopseal_broker.store.engine.database import LOCK_TIMEOUT_SECONDS

_AUXILIARY_SUFFIXES = ("-wal", "-shm", "-journal")
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_PRIMARY_CODE_MASK = 0xFF  # The low byte of an extended result code is its primary code.
_LOCK_TIMEOUT_SECONDS = 0.2


@contextlib.contextmanager
def create_temporary_copy(source: Path, *, sibling: Path) -> Iterator[Path]:
    """Yields a private, vacuumed snapshot of `source` on the file system of `sibling`, and deletes it afterwards."""
    try:
        temporary_directory = tempfile.TemporaryDirectory(prefix=".hopseal-", dir=sibling.parent)
    except OSError as error:
        raise OperatorError(f"Cannot write in {sibling.parent}: {error.strerror}.") from None
    with temporary_directory:
        copy = Path(temporary_directory.name).absolute() / "copy.db"
        copy.touch(mode=0o600)
        try:
            with contextlib.closing(_open_connection(source, "ro", timeout_seconds=LOCK_TIMEOUT_SECONDS)) as connection:
                _require_valid_database(connection, source)
                connection.execute("VACUUM INTO ?", [str(copy)])
            with contextlib.closing(_open_connection(copy, "rw", timeout_seconds=0)) as connection:
                backup_marker.mark_if_backup(connection)
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & _PRIMARY_CODE_MASK in _CORRUPTION_CODES:
                raise _build_corruption_error(source) from None
            raise OperatorError(f"Cannot copy {source} to {sibling.parent}: {error}.") from None
        yield copy


def _require_valid_database(connection: sqlite3.Connection, path: Path) -> None:
    if connection.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
        raise _build_corruption_error(path)
    tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    if not tables >= {"alembic_version", "chains", "signing_keys"}:
        raise OperatorError(f"{path} is not a Hopseal database. Use a file that `hopseal backup` wrote.")


def _build_corruption_error(path: Path) -> OperatorError:
    return OperatorError(f"{path} is damaged, or is not a SQLite database. Use an earlier backup.")


def is_backup_file(path: Path) -> bool:
    """False if `path` cannot be read. A read-only connection would leave -wal and -shm files behind."""
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(_open_connection(path, "rw", timeout_seconds=_LOCK_TIMEOUT_SECONDS)) as connection,
    ):
        return backup_marker.is_backup(connection)
    return False


def publish_file(copy: Path, destination: Path) -> None:
    """Moves `copy` to `destination` durably. Raises FileExistsError if `destination` exists."""
    _sync_path(copy)
    destination.touch(mode=0o600, exist_ok=False)  # Not a hard link, which some backup media lack.
    copy.replace(destination)
    _sync_path(destination.parent)


@contextlib.contextmanager
def lock_database_exclusively(live_file: Path) -> Iterator[sqlite3.Connection | None]:
    """Yields a connection that holds an exclusive lock, or None if the file is missing or too corrupt to open."""
    if not live_file.exists():
        yield None
        return
    with contextlib.ExitStack() as stack:
        try:
            connection = stack.enter_context(
                contextlib.closing(_open_connection(live_file, "rw", timeout_seconds=_LOCK_TIMEOUT_SECONDS))
            )
            # In WAL mode even an idle connection holds a shared lock, so this fails for as long as a broker runs.
            connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
            was_wal = connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
            connection.execute("PRAGMA journal_mode = DELETE").fetchall()  # Checkpoints the WAL into the main file.
        except sqlite3.Error as error:
            if error.sqlite_errorcode & _PRIMARY_CODE_MASK == sqlite3.SQLITE_BUSY:
                raise OperatorError(f"A broker or another program has {live_file} open. Stop it first.") from None
            if error.sqlite_errorcode & _PRIMARY_CODE_MASK not in _CORRUPTION_CODES:
                raise OperatorError(f"Cannot open {live_file}: {error}. Check its permissions.") from None
        else:
            inode = live_file.stat().st_ino
            try:
                yield connection
            finally:
                # After a failed restore the file stays in use, and outside WAL mode it would be treated as a backup.
                if was_wal and live_file.exists() and live_file.stat().st_ino == inode:
                    connection.execute("PRAGMA journal_mode = WAL").fetchall()
            return
    yield None


def replace_database_file(copy: Path, live_file: Path, *, replaced_file: Path, is_self_contained: bool) -> None:
    """Moves `copy` to `live_file`, and any previous database to `replaced_file`.

    `is_self_contained` is true if the previous database has no commits in a WAL or journal file.
    """
    with contextlib.closing(_open_connection(copy, "rw", timeout_seconds=0)) as connection:
        connection.execute("PRAGMA journal_mode = DELETE").fetchall()  # Checkpoints the WAL into the main file.
        connection.execute("PRAGMA journal_mode = WAL").fetchall()  # The mode that distinguishes it from a backup.
    if os.name == "posix" and os.geteuid() == 0:  # The broker does not run as root, and has to open it.
        owner = (live_file if live_file.exists() else live_file.parent).stat()
        os.chown(copy, owner.st_uid, owner.st_gid)
    _sync_path(copy)
    if is_self_contained:
        with contextlib.suppress(OSError):
            # With a hard link the path always exists. Otherwise a starting broker could create an empty database.
            replaced_file.hardlink_to(live_file)
    if not replaced_file.exists():
        # Move the main file first, since it would lose commits without its WAL. A leftover WAL would corrupt `copy`.
        for suffix in ("", *_AUXILIARY_SUFFIXES):
            with contextlib.suppress(FileNotFoundError):
                Path(f"{live_file}{suffix}").rename(f"{replaced_file}{suffix}")
    _sync_path(live_file.parent)
    copy.replace(live_file)
    _sync_path(live_file.parent)


def _open_connection(path: Path, mode: str, *, timeout_seconds: float) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    connection = sqlite3.connect(uri, uri=True, timeout=timeout_seconds, isolation_level=None)
    connection.execute("PRAGMA fullfsync = ON")
    return connection


def _sync_path(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
