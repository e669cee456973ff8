"""Reading the database that a restore replaces. It is never migrated, so it may have an earlier schema."""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sqlalchemy import ColumnElement, Connection, NullPool, StaticPool, create_engine, exc, func, inspect, select
from sqlmodel import SQLModel

from hopseal_broker.errors import OperatorError
from hopseal_broker.store.engine import rows
from hopseal_broker.store.engine.database_url import parse_database_url
lazy from hopseal_broker.store.engine import postgresql

_TIMEOUT_SECONDS = 300  # For one statement, which may read every receipt.


class UnreadableDatabase(OperatorError):
    """The replaced database is missing, damaged or unreachable."""


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (exc.DBAPIError, sqlite3.Error, ValueError) as error:
        description = str(getattr(error, "orig", error)).partition("\n")[0]
        raise UnreadableDatabase(f"Cannot read the replaced database: {description}") from None


class ReplacedDatabase:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        with _translate_errors():
            columns = inspect(connection).get_multi_columns()
        self._columns = {
            name: {column["name"] for column in table_columns} for (_, name), table_columns in columns.items()
        }

    def list_rows[Row: SQLModel](self, model: type[Row], *where: ColumnElement[bool]) -> list[Row]:
        """A table that its schema lacks is empty, and a column that it lacks has the model's default."""
        table = rows.get_table(model)
        if table.name not in self._columns:
            return []
        columns = [column for column in table.columns if column.name in self._columns[table.name]]
        with _translate_errors():
            return rows.fetch_rows(self._connection, model, select(*columns).where(*where))

    def is_same_postgresql_database(self, connection: Connection) -> bool:
        """Two URLs can name one database. Advisory locks conflict only within a database."""
        if {connection.dialect.name, self._connection.dialect.name} != {"postgresql"}:
            return False
        acquire_lock = select(func.pg_try_advisory_xact_lock(secrets.randbits(62)))
        connection.execute(acquire_lock)
        with _translate_errors():
            return not self._connection.scalar(acquire_lock)


@contextmanager
def wrap_sqlite_connection(connection: sqlite3.Connection) -> Iterator[ReplacedDatabase]:
    """Leaves `connection` open, with its locks."""
    with create_engine("sqlite://", creator=lambda: connection, poolclass=StaticPool).connect() as wrapped:
        yield ReplacedDatabase(wrapped)


@contextmanager
def open_replaced_database(url: str, directory: Path) -> Iterator[ReplacedDatabase]:
    if not url.startswith(("sqlite:///", "postgresql://", "postgres://")):
        raise OperatorError("--replaced must be a URL: postgresql://USER@HOST/DATABASE or sqlite:///FILE.")
    location = parse_database_url(url, directory, read_only=True, subject="The --replaced URL")
    if isinstance(location, Path):
        with _translate_errors():
            sqlite_connection = sqlite3.connect(f"{location.as_uri()}?mode=ro", uri=True)
        with closing(sqlite_connection), wrap_sqlite_connection(sqlite_connection) as replaced:
            yield replaced
        return
    engine = postgresql.build_engine(
        location, read_only=True, timeout_seconds=_TIMEOUT_SECONDS, poolclass=NullPool, hide_parameters=True
    )
    with _translate_errors():
        connection = engine.connect().execution_options(isolation_level="REPEATABLE READ")
    with connection:
        yield ReplacedDatabase(connection)
