"""Connections to PostgreSQL: libpq's URLs, a response timeout, and the detection of poolers and read-only nodes."""

import re
import time
from typing import Any

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Engine, create_engine, event
from sqlalchemy.engine import ExceptionContext

_DEFAULT_PARAMETERS = {"connect_timeout": 5, "tcp_user_timeout": 10_000, "keepalives_idle": 10}
# read_only_sql_transaction, and object_not_in_prerequisite_state for "recovery is in progress".
_READ_ONLY_SQLSTATES = ("25006", "55000")


class TimedConnection(psycopg.Connection[Any]):
    """libpq has no response timeout, and the kernel of a frozen server still acknowledges TCP keepalives."""

    timeout_seconds: float | None = None
    is_pooled = False

    def wait[T](self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        if self.timeout_seconds is not None:
            gen = self._enforce_timeout(gen, self.timeout_seconds)
        return super().wait(gen, *args, **kwargs)

    def _enforce_timeout[T](self, operation: PQGen[T], seconds: float) -> PQGen[T]:
        """psycopg resumes `operation` at every poll interval, whether or not the socket is ready."""
        deadline = time.monotonic() + seconds
        try:
            state = next(operation)
            while True:
                ready = yield state
                if not ready and time.monotonic() > deadline:
                    self.pgconn.finish()
                    raise psycopg.OperationalError(f"PostgreSQL did not respond within {seconds:g} s")
                state = operation.send(ready)
        except StopIteration as completion:
            result: T = completion.value
            return result


def parse_url(url: str, *, read_only: bool) -> dict[str, Any]:
    """Returns libpq's parameters. Raises ValueError with no message, since libpq's can quote the password."""
    try:
        parameters = conninfo_to_dict(url)
    except psycopg.ProgrammingError:
        raise ValueError from None
    host, port, name = (str(parameters.get(key, "")) for key in ("host", "port", "dbname"))
    # An unencoded @ or / moves part of the password into these, which connection errors print.
    if "@" in host or "@" in name or not re.fullmatch(r"[0-9,]*", port):
        raise ValueError
    return {**_DEFAULT_PARAMETERS, "target_session_attrs": "any" if read_only else "read-write", **parameters}


def build_engine(parameters: dict[str, Any], *, read_only: bool, timeout_seconds: float, **options: Any) -> Engine:
    # Each statement after the write lock has to see what the lock's last holder committed.
    engine = create_engine(
        "postgresql+psycopg://",
        connect_args=parameters,
        isolation_level="READ COMMITTED",
        execution_options={"postgresql_readonly": True} if read_only else {},
        **options,
    )

    @event.listens_for(engine, "do_connect")
    def open_connection(_dialect: object, _record: object, _args: object, kwargs: dict[str, Any]) -> TimedConnection:
        connection = TimedConnection.connect(**kwargs)
        connection.timeout_seconds = timeout_seconds
        try:
            # A pooler sends a synthetic process ID at startup, because it routes cancel requests itself.
            row = connection.execute("SELECT pg_backend_pid()").fetchone()
            connection.rollback()
        except BaseException:
            connection.close()
            raise
        connection.is_pooled = row != (connection.info.backend_pid,)
        if connection.is_pooled:
            connection.prepare_threshold = None  # The next transaction may run in another server session.
        return connection

    event.listen(engine, "handle_error", _disconnect_if_read_only)
    return engine


def _disconnect_if_read_only(context: ExceptionContext) -> None:
    """Discards the pool, so that the next connection looks for the writer again."""
    if getattr(context.original_exception, "sqlstate", None) in _READ_ONLY_SQLSTATES:
        context.is_disconnect = True
