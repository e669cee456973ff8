"""Statements that take a whole batch as one JSON parameter.

Their text does not vary with the size of the batch, so SQLAlchemy renders and the database prepares each once.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from sqlalchemy import Connection, CursorResult, Insert, Select, column, insert, select, text
from sqlmodel import SQLModel

from hopseal_broker.store.engine import rows

Values = Sequence[Mapping[str, Any]]


def look_up_rows(
    connection: Connection, model: type[SQLModel], keys: Iterable[str], *column_names: str
) -> Sequence[Any]:
    """Returns the rows whose primary key is in `keys`, each as the key followed by `column_names`."""
    statement = _build_lookup(connection.dialect.name, model, column_names)
    return connection.execute(statement, {"batch": json.dumps([*keys])}).all()


def insert_rows(connection: Connection, model: type[SQLModel], values: Values) -> None:
    _execute_insert(connection, model, values, skip_conflicts=False)


def insert_new_rows(connection: Connection, model: type[SQLModel], values: Values) -> set[str]:
    """Inserts the rows whose primary key does not exist yet, and returns their keys."""
    return set(_execute_insert(connection, model, values, skip_conflicts=True).scalars().all())


def _execute_insert(
    connection: Connection, model: type[SQLModel], values: Values, *, skip_conflicts: bool
) -> CursorResult[Any]:
    statement = _build_insert(connection.dialect.name, model, skip_conflicts)
    return connection.execute(statement, {"batch": json.dumps(values)})


@cache
def _build_lookup(dialect: str, model: type[SQLModel], column_names: tuple[str, ...]) -> Select[Any]:
    table = rows.get_table(model)
    (key,) = table.primary_key
    membership_sql = (
        "IN (SELECT value FROM json_each(:batch))"
        if dialect == "sqlite"
        else "= ANY (ARRAY(SELECT json_array_elements_text(CAST(:batch AS json))))"
    )
    return select(key, *(table.c[name] for name in column_names)).where(text(f"{key.name} {membership_sql}"))


@cache
def _build_insert(dialect: str, model: type[SQLModel], skip_conflicts: bool) -> Insert:
    table = rows.get_table(model)
    names = table.columns.keys()
    if dialect == "sqlite":
        fields = (text(f"json_extract(value, '$.{name}')") for name in names)
        # Without a WHERE, SQLite reads ON CONFLICT as the start of a join.
        source = select(*fields).select_from(text("json_each(:batch)")).where(text("true"))
    else:
        records = text(f"json_populate_recordset(CAST(NULL AS {table.name}), CAST(:batch AS json))")
        source = select(*map(column, names)).select_from(records)
    statement = rows.build_insert_returning_new(dialect, model) if skip_conflicts else insert(table)
    return statement.from_select(names, source)
