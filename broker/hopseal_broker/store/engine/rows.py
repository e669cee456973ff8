"""Typed rows through SQLAlchemy Core. There is no ORM session, so nothing is cached or flushed implicitly."""

from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, Executable, Insert, Table, func, insert, literal, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Mapped
from sqlmodel import SQLModel


def get_table(model: type[SQLModel]) -> Table:
    return SQLModel.metadata.tables[str(model.__tablename__)]


def fetch_rows[Row: SQLModel](connection: Connection, model: type[Row], statement: Executable) -> list[Row]:
    return [model(**row) for row in connection.execute(statement).mappings()]


def find_row[Row: SQLModel](connection: Connection, model: type[Row], *where: ColumnElement[bool]) -> Row | None:
    matches = fetch_rows(connection, model, select(get_table(model)).where(*where).limit(1))
    return matches[0] if matches else None


def has_word(words: Mapped[str], word: str) -> ColumnElement[bool]:
    """Returns a condition that the space-separated column `words` contains `word`."""
    # LIKE is case-insensitive on SQLite.
    padded = literal(" ") + words + " "
    return func.replace(padded, f" {word} ", "") != padded


def get_column_values(row: SQLModel) -> dict[str, Any]:
    return {name: getattr(row, name) for name in type(row).model_fields}


def insert_row(connection: Connection, row: SQLModel) -> None:
    connection.execute(insert(get_table(type(row))), get_column_values(row))


def insert_row_if_new(connection: Connection, row: SQLModel) -> bool:
    """Inserts `row` and returns True, or returns False if it conflicts with a unique key."""
    statement = build_insert_returning_new(connection.dialect.name, type(row))
    return connection.execute(statement, get_column_values(row)).first() is not None


def upsert_row(connection: Connection, row: SQLModel) -> None:
    """Inserts `row`, or replaces the row with the same primary key."""
    table = get_table(type(row))
    statement = _build_dialect_insert(connection.dialect.name, table).values(get_column_values(row))
    connection.execute(
        statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=get_column_values(row))
    )


def build_insert_ignoring_conflicts(dialect: str, model: type[SQLModel]) -> Insert:
    """Builds an INSERT that skips rows that conflict with a unique key."""
    return _build_dialect_insert(dialect, get_table(model)).on_conflict_do_nothing()


@cache
def build_insert_returning_new(dialect: str, model: type[SQLModel]) -> Insert:
    """Builds an INSERT that skips conflicting rows and returns the primary keys of the others."""
    return build_insert_ignoring_conflicts(dialect, model).returning(*get_table(model).primary_key)


def _build_dialect_insert(dialect: str, table: Table) -> sqlite.Insert | postgresql.Insert:
    return sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)
