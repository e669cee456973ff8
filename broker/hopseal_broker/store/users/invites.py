"""Single-use invites, each of which lets one user enrol a first passkey."""

import secrets

from sqlalchemy import Connection, delete, select
from sqlmodel import col

from hopseal.wire.jose import compute_digest
from hopseal_broker.errors import OAuthError, PageError
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Invite, User
from hopseal_broker.store.users import passkeys, users

INVITE_SECONDS = 24 * 3600


def create_invite(connection: Connection, principal: str, *, now: float) -> str:
    """Replaces any invite for `principal`. Returns the secret, which is valid once within `INVITE_SECONDS`."""
    users.ensure_user(connection, principal, now=now)
    delete_invites(connection, principal)
    secret = secrets.token_urlsafe(32)
    invite = Invite(digest=compute_digest(secret), principal=principal, expires_at=int(now) + INVITE_SECONDS)
    rows.insert_row(connection, invite)
    return secret


def get_invited_user(connection: Connection, secret: str, *, now: float) -> User:
    """Returns the user invited by `secret`. Raises PageError if the invite is invalid or the user has a passkey."""
    invited_principal = (
        select(col(Invite.principal)).filter_by(digest=compute_digest(secret)).where(col(Invite.expires_at) > int(now))
    )
    user = rows.find_row(connection, User, col(User.principal).in_(invited_principal))
    if user is None:
        raise _build_invalid_invite_error()
    if passkeys.has_passkey(connection, user.principal):
        raise PageError("has_passkey", "You already have a passkey, and an invite cannot add another.", status=409)
    return user


def consume_invite(connection: Connection, secret: str, principal: str, *, now: float) -> None:
    """Deletes the invite with `secret`. Raises PageError unless it is valid and belongs to `principal`."""
    get_invited_user(connection, secret, now=now)
    statement = delete(Invite).filter_by(digest=compute_digest(secret), principal=principal)
    if not connection.execute(statement).rowcount:
        raise _build_invalid_invite_error()


def delete_invites(connection: Connection, principal: str) -> None:
    connection.execute(delete(Invite).filter_by(principal=principal))


def _build_invalid_invite_error() -> OAuthError:
    return PageError("dead_invite", "This link was already used, has expired or is incomplete. Ask for a new one.")
