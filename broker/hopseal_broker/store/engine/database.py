"""Opens and migrates the database, and provides its connections and transactions."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, cast

from sqlalchemy import Connection, exc, inspect

from hopseal_broker.errors import OperatorError
from hopseal_broker.store import migrations
from hopseal_broker.store.engine import older_schemas, sqlite, timelines
from hopseal_broker.store.engine.database_url import parse_database_url
lazy from hopseal_broker.store.engine import postgresql  # A broker on SQLite never loads psycopg.

log = logging.getLogger(__name__)

READER_THREAD_COUNT = 4
LOCK_TIMEOUT_SECONDS = 10
RESPONSE_TIMEOUT_SECONDS = LOCK_TIMEOUT_SECONDS + 2  # Above the lock timeout, whose error is more specific.
MAINTENANCE_TIMEOUT_SECONDS = 600  # For migrations and commands, where one statement may cover a whole table.
_SLOW_FAILURE_SECONDS = 1.5  # Below libpq's shortest connect_timeout.
_FAIL_FAST_SECONDS = 1
_WRITE_LOCK_ID = 0x686F7073  # "hops": the ID of PostgreSQL's advisory lock.
# A worker that freezes while it holds the write lock must not stop the others for long. The settings are local to the
# transaction, because a pooler may run the next one in another session.
_TRANSACTION_SETTINGS = (
    f"set_config('lock_timeout', '{LOCK_TIMEOUT_SECONDS}s', true), "
    f"set_config('idle_in_transaction_session_timeout', '{LOCK_TIMEOUT_SECONDS}s', true), "
    "CASE WHEN current_setting('synchronous_commit') IN ('off', 'local') "
    "THEN set_config('synchronous_commit', 'on', true) END"
)
_EXCLUSIVE_LOCK = f"{_TRANSACTION_SETTINGS}, pg_advisory_xact_lock({_WRITE_LOCK_ID})"
_SHARED_LOCK = f"{_TRANSACTION_SETTINGS}, pg_advisory_xact_lock_shared({_WRITE_LOCK_ID})"
_SETTING = "the config's `database` (or HOPSEAL_DATABASE)"
_NOT_MADE = f"Correct {_SETTING}, or run `hopseal serve`, which creates it."

# These indicate an unavailable, full or locked database, and not an invalid statement.
OUTAGE_ERRORS = (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)


class DatabaseUnavailable(OperatorError):
    """The database could not be read, or a commit was not confirmed."""


class DatabaseMissing(OperatorError):
    """The database is missing or empty, and `create` is false."""


class Database:
    def __init__(
        self, url: str, directory: Path, *, create: bool, read_only: bool, synchronous_standby: bool, timeout: float
    ) -> None:
        self.is_sqlite = url.startswith("sqlite:")
        self.is_pooled = False
        self.timeline = 0  # The highest PostgreSQL timeline that this process has served.
        self.connection_parameters: dict[str, Any] = {}
        self._read_only = read_only
        self._synchronous_standby = synchronous_standby
        self._last_timeout = (0.0, "")  # The monotonic time until which calls fail fast, and their message.
        options: dict[str, Any] = {
            "hide_parameters": True,
            "pool_size": READER_THREAD_COUNT + 1,
            "pool_timeout": LOCK_TIMEOUT_SECONDS,
        }
        options["pool_use_lifo"] = True  # SQLite drops a connection's page cache whenever another one has written.
        location = parse_database_url(url, directory, read_only=read_only)
        if isinstance(location, Path):
            path = location
            if not path.exists():
                if not create:
                    raise DatabaseMissing(f"There is no database at {path}. {_NOT_MADE}")
                path.touch(mode=0o600)
            self.engine = sqlite.build_engine(
                path, read_only=read_only, lock_timeout_seconds=LOCK_TIMEOUT_SECONDS, **options
            )
        else:
            self.connection_parameters = location
            self.engine = postgresql.build_engine(
                self.connection_parameters, read_only=read_only, timeout_seconds=timeout, **options
            )

    @classmethod
    def open(
        cls,
        url: str,
        directory: Path,
        *,
        create: bool = True,
        read_only: bool = False,
        synchronous_standby: bool = False,
        timeout_seconds: float = MAINTENANCE_TIMEOUT_SECONDS,
    ) -> Self:
        """Connects and, unless `read_only`, migrates. A relative SQLite path is relative to `directory`."""
        create = create and not read_only
        try:
            database = cls(
                url,
                directory,
                create=create,
                read_only=read_only,
                synchronous_standby=synchronous_standby,
                timeout=timeout_seconds,
            )
        except OSError as error:
            hint = f"Create its directory, writable by this user, or correct {_SETTING}."
            raise OperatorError(f"Cannot open the database {error.filename}: {error.strerror}. {hint}") from None
        try:
            database._prepare_schema(create=create)
        except DatabaseUnavailable as error:
            hint = "See that PostgreSQL runs and has this role and database (`createdb`)"
            if database.is_sqlite:
                hint = "Check that this user can write its file and directory, and that no other process locks it"
            raise DatabaseUnavailable(f"{error}\n{hint}, or correct {_SETTING}.") from None
        except exc.DBAPIError as error:
            hint = f"Set {_SETTING} to a database that only Hopseal uses and that this user can write."
            raise OperatorError(f"Cannot open the database: {error.orig}\n{hint}") from None
        return database

    def _prepare_schema(self, *, create: bool) -> None:
        with self._connect() as connection:
            if not self.is_sqlite:
                self.is_pooled = _get_driver_connection(connection).is_pooled
            table_names = set(inspect(connection).get_table_names())
            migrations.reject_foreign_tables(table_names)
            if not table_names and not create:
                raise DatabaseMissing(f"The database is empty. {_NOT_MADE}")
            if not migrations.is_current(connection):
                if self._read_only:
                    migrations.require_known_revision(connection)
                    older_schemas.read_missing_columns_as_null(connection)
                else:
                    with self._begin_maintenance(connection):
                        migrations.upgrade(connection)
            if not self.is_sqlite and not self._read_only:
                self._verify_timeline(connection)

    @contextmanager
    def open_connection(self) -> Iterator[Connection]:
        """Yields a connection for reads."""
        with self._connect() as connection:
            # A direct connection ends with its server. Behind a pooler, any transaction may reach another node.
            if not (self.is_sqlite or self._read_only) and (self.is_pooled or "is_verified" not in connection.info):
                self._verify_timeline(connection)
                connection.info["is_verified"] = True
            yield connection

    @contextmanager
    def begin_transaction(self, *, exclusive: bool = True) -> Iterator[Connection]:
        """Yields a connection in a transaction, which commits durably when the block exits.

        Args:
            exclusive: If True, no other writer runs concurrently in any process. If False, the transaction takes the
                shared lock on PostgreSQL, which suffices for `tokens.record_entries`. SQLite has only one writer.
        """
        with self._connect() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                self._verify_timeline(connection, lock=_EXCLUSIVE_LOCK if exclusive else _SHARED_LOCK)
            yield connection
            connection.commit()

    @contextmanager
    def _connect(self) -> Iterator[Connection]:
        started_at = time.monotonic()
        retry_at, message = self._last_timeout
        if started_at < retry_at:  # Otherwise each queued call would wait for its own timeout.
            raise DatabaseUnavailable(message)
        try:
            with self.engine.connect() as connection:
                yield connection
        except OUTAGE_ERRORS as error:
            driver_error = getattr(error, "orig", error)
            message = f"The database is unavailable: {str(driver_error).partition('\n')[0]}"
            has_no_response = not self.is_sqlite and getattr(driver_error, "sqlstate", None) is None
            if has_no_response and time.monotonic() - started_at > _SLOW_FAILURE_SECONDS:
                self._last_timeout = (time.monotonic() + _FAIL_FAST_SECONDS, message)
                log.warning("%s", message)
            raise DatabaseUnavailable(message) from None

    @contextmanager
    def _begin_maintenance(self, connection: Connection) -> Iterator[None]:
        """An exclusive transaction with the long response timeout, on any timeline."""
        connection.rollback()  # Two holders of the shared lock that both requested the exclusive one would deadlock.
        if self.is_sqlite:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield
            connection.commit()
            return
        connection.exec_driver_sql(f"SELECT {_EXCLUSIVE_LOCK}")
        driver = _get_driver_connection(connection)
        previous_timeout_seconds = driver.timeout_seconds
        driver.timeout_seconds = MAINTENANCE_TIMEOUT_SECONDS
        try:
            yield
        finally:
            driver.timeout_seconds = previous_timeout_seconds
        connection.commit()

    def _verify_timeline(self, connection: Connection, *, lock: str = "NULL") -> None:
        """Begins a transaction on the recorded timeline, and evaluates the SQL `lock` in the same round trip."""
        statement = f"SELECT {timelines.VERIFIED_TIMELINE_SQL}, {lock}"
        latest_timeline = self.timeline
        timeline = connection.exec_driver_sql(statement).scalar()
        if timeline is None or timeline < latest_timeline:
            with self._begin_maintenance(connection):
                timelines.reconcile_timeline(
                    connection, synchronous_standby=self._synchronous_standby, latest_timeline=latest_timeline
                )
            timeline = connection.exec_driver_sql(statement).scalar()
        if timeline is None or timeline < latest_timeline:
            connection.invalidate()
            raise DatabaseUnavailable(
                f"The database is unavailable: this node is not on timeline {latest_timeline}, which the broker has "
                "served. Stop the former primary, or restart the broker to use it."
            )
        if timeline > self.timeline:
            self.timeline = timeline


def _get_driver_connection(connection: Connection) -> postgresql.TimedConnection:
    return cast("postgresql.TimedConnection", connection.connection.driver_connection)
