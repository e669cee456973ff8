"""Marks a SQLite file as a backup, so that no broker serves it before `hopseal restore` has revoked its chains."""

import sqlite3

from sqlalchemy import Connection

from hopseal_broker.errors import OperatorError

_APPLICATION_ID = 0x4853424B  # "HSBK", in the file header's application_id field.


def is_backup(connection: sqlite3.Connection) -> bool:
    """The first release wrote no marker, but its backups are not in WAL mode, and a live database always is."""
    if connection.execute("PRAGMA application_id").fetchall() == [(_APPLICATION_ID,)]:
        return True
    # The schema is read first: a database that a concurrent worker creates is in WAL mode before it has a table.
    has_schema = bool(connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'signing_keys'").fetchall())
    return has_schema and connection.execute("PRAGMA journal_mode").fetchall() != [("wal",)]


def mark_if_backup(connection: sqlite3.Connection) -> None:
    """Must precede the switch to WAL mode, which would make an unmarked backup look like a live database."""
    if is_backup(connection):
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")


def clear_marker(connection: Connection) -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA application_id = 0")


def reject_backup(connection: Connection) -> None:
    if connection.dialect.name != "sqlite":
        return
    if connection.exec_driver_sql("PRAGMA application_id").scalar() == _APPLICATION_ID:
        raise OperatorError(
            "The database is a backup, in which approvals that were since redeemed are open again. "
            "Run `hopseal restore --finish` first, with `--replaced URL` if the previous database still exists."
        )
