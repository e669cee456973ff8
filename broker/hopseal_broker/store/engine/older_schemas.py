"""Reads a database of an earlier release without migrating it."""

from typing import Any

from sqlalchemy import Connection, inspect
from sqlmodel import SQLModel

from hopseal_broker.store import models  # noqa: F401  # Fills SQLModel.metadata.


def read_missing_columns_as_null(connection: Connection) -> None:
    """Applies to every later statement of the engine. A view could do the same, but creating one is a write."""
    stored_columns = {
        name: {column["name"] for column in columns}
        for (_, name), columns in inspect(connection).get_multi_columns().items()
    }
    missing_columns = {
        column
        for name, table in SQLModel.metadata.tables.items()
        for column in table.columns
        if name in stored_columns and column.name not in stored_columns[name]
    }
    base_compiler: Any = connection.dialect.statement_compiler

    def compile_column(compiler: Any, column: Any, **options: Any) -> str:
        sql: str = base_compiler.visit_column(compiler, column, **options)  # It also registers the result column.
        return "NULL" if column in missing_columns else sql

    connection.dialect.statement_compiler = type(
        "OlderSchemaCompiler", (base_compiler,), {"visit_column": compile_column}
    )
