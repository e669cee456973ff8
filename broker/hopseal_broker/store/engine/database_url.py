"""Parsing database URLs."""

from pathlib import Path
from typing import Any

from sqlalchemy import exc, make_url

from hopseal_broker.errors import OperatorError
lazy from hopseal_broker.store.engine import postgresql  # A broker on SQLite never loads psycopg.


def parse_database_url(
    url: str, directory: Path, *, read_only: bool, subject: str = "The database URL"
) -> Path | dict[str, Any]:
    """Returns the path of a SQLite file, resolved against `directory`, or libpq's connection parameters.

    Raises OperatorError if `url` is malformed. The message names `subject` and omits `url`, which may hold a password.
    """
    try:
        if not url.startswith("sqlite:"):  # SQLAlchemy cannot parse every libpq URL.
            return postgresql.parse_url(url, read_only=read_only)
        return (directory / (make_url(url).database or "")).resolve()
    except exc.ArgumentError, ValueError:
        raise OperatorError(
            f"{subject} is malformed. Use postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
            "and percent-encode any @ or / in the password."
        ) from None


def get_sqlite_path(url: str, directory: Path) -> Path | None:
    """Returns the path of the SQLite file that `url` names, or None for PostgreSQL."""
    location = parse_database_url(url, directory, read_only=True)
    return location if isinstance(location, Path) else None
