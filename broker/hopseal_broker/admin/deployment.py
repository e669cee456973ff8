"""Database access for administrative operations."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection

from hopseal_broker.config import Config
from hopseal_broker.store.audit import entries
from hopseal_broker.store.audit.reports import Report
from hopseal_broker.store.engine import backup_marker
from hopseal_broker.store.engine.database import Database, DatabaseMissing


@dataclass(frozen=True, slots=True)
class QueryResult[Rows: Iterable[object] = list[Report]]:
    """The rows of a query, and warnings that explain why it may have found none."""

    rows: Rows
    warnings: Sequence[str] = ()


class Deployment:
    """A config and its open database.

    `create` is false by default, because a revocation would appear to succeed in a database that was created at a
    misspelt path.
    """

    def __init__(self, config: Config, *, create: bool = False, read_only: bool = False) -> None:
        self.config = config
        self.database = Database.open(
            config.database,
            config.directory,
            create=create,
            read_only=read_only,
            synchronous_standby=config.synchronous_standby,
        )

    @contextmanager
    def begin_audited_transaction(self, action: str, *, actor: str | None, **attributes: Any) -> Iterator[Connection]:
        """Begins a transaction that also records `action` in the audit log. Restores match `action` by value."""
        with self.database.begin_transaction() as connection:
            backup_marker.reject_backup(connection)
            yield connection
            entry = entries.build_entry(entries.OPERATOR, now=time.time(), action=action, login=actor, **attributes)
            entries.add_entries(connection, entry)


def query_if_created[Row](config: Config, query: Callable[[Connection], Iterable[Row]]) -> QueryResult[list[Row]]:
    """Runs `query`, or returns no rows and a warning if the broker has not created its database yet."""
    try:
        deployment = Deployment(config, read_only=True)
    except DatabaseMissing as error:
        return QueryResult([], [str(error)])
    with deployment.database.open_connection() as connection:
        return QueryResult(list(query(connection)))
