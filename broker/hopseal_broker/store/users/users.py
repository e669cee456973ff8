"""User rows, and the identities that OpenID providers assert for them."""

import secrets
from dataclasses import dataclass

from sqlalchemy import Connection, select, update
from sqlmodel import col

from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Cutoff, User


@dataclass(frozen=True, slots=True)
class Identity:
    """The claims of a provider's verified ID token."""

    principal: str
    name: str | None
    email: str | None
    authenticated_at: int | None  # The token's auth_time claim.
    assume_fresh: bool  # Whether the operator lets a token without auth_time count as a fresh sign-in.


def ensure_user(connection: Connection, principal: str, *, now: float) -> None:
    rows.insert_row_if_new(connection, User(principal=principal, handle=secrets.token_urlsafe(32), created_at=int(now)))


def get_user(connection: Connection, principal: str) -> User:
    """Returns the user for `principal`, which must come from a row with a foreign key to `users`."""
    return rows.fetch_rows(connection, User, select(rows.get_table(User)).filter_by(principal=principal))[0]


def get_cutoff_time(connection: Connection, principal: str) -> int | None:
    """Returns when the operator last reset or disabled `principal`, or None."""
    return connection.scalar(select(col(Cutoff.at)).filter_by(principal=principal, starter=""))


def update_profile(connection: Connection, identity: Identity) -> None:
    statement = update(User).filter_by(principal=identity.principal)
    connection.execute(statement.values(name=identity.name, email=identity.email))
