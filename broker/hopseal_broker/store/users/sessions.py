"""Browser sessions. Only the digest of a session's secret is stored."""

import secrets

from sqlalchemy import Connection, delete
from sqlmodel import col

from hopseal.wire.jose import compute_digest
from hopseal_broker.errors import PageError
from hopseal_broker.store.engine import change_events, rows
from hopseal_broker.store.models import User, UserSession
from hopseal_broker.store.oauth import revocations
from hopseal_broker.store.users import users

SESSION_SECONDS = 12 * 3600


def create_session(
    connection: Connection, principal: str, passkey_id: str | None, *, authenticated_at: int | None = None, now: float
) -> str:
    """Returns the new session's secret."""
    revocations.require_enabled(connection, principal)
    secret = secrets.token_urlsafe(32)
    row = UserSession(
        digest=compute_digest(secret),
        principal=principal,
        passkey_id=passkey_id,
        authenticated_at=authenticated_at,
        created_at=int(now),
        expires_at=int(now) + SESSION_SECONDS,
    )
    rows.insert_row(connection, row)
    return secret


def find_session_with_user(connection: Connection, secret: str, *, now: float) -> tuple[UserSession, User] | None:
    session = rows.find_row(
        connection,
        UserSession,
        col(UserSession.digest) == compute_digest(secret),
        col(UserSession.expires_at) > int(now),
    )
    if session is None:
        return None
    return session, users.get_user(connection, session.principal)


def require_active_session(connection: Connection, session: UserSession) -> None:
    """Raises PageError if a reset or sign-out deleted `session` after the route read it."""
    if not rows.find_row(connection, UserSession, col(UserSession.digest) == session.digest):
        raise build_signed_out_error()


def end_session(connection: Connection, session: UserSession, *, now: float) -> None:
    delete_session(connection, session)
    publish_session_change(connection, session.principal, now=now)


def delete_session(connection: Connection, session: UserSession) -> None:
    connection.execute(delete(UserSession).filter_by(digest=session.digest))


def publish_session_change(connection: Connection, principal: str, *, now: float) -> None:
    """Wakes the event streams of `principal`, so that those whose session was deleted close."""
    change_events.publish_events(connection, [change_events.build_inbox_topic(principal)], now=now)


def build_signed_out_error() -> PageError:
    return PageError("signed_out", "Your sign-in has ended. Reload the page to sign in.", status=403)
