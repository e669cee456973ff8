"""Enrolment of a first passkey, authorized by an invite or by a recent sign-in at a provider."""

from enum import StrEnum

from sqlalchemy import Connection

from hopseal_broker.errors import PageError
from hopseal_broker.store.models import Passkey, User, UserSession
from hopseal_broker.store.users import invites, passkeys, sessions, users
from hopseal_broker.store.users.challenges import Challenge, consume_challenge

MAX_AUTHENTICATION_AGE_SECONDS = 300


class EnrolmentEligibility(StrEnum):
    """Whether a session can enrol a first passkey. Only `FRESH` can."""

    HAS_PASSKEY = "has_passkey"
    FRESH = "fresh"
    STALE = "stale"
    UNDATED = "undated"  # The provider's ID token had no auth_time.


def get_enrolment_eligibility(connection: Connection, session: UserSession, *, now: float) -> EnrolmentEligibility:
    if passkeys.has_passkey(connection, session.principal):
        return EnrolmentEligibility.HAS_PASSKEY
    if session.authenticated_at is None:
        return EnrolmentEligibility.UNDATED
    if now - session.authenticated_at <= MAX_AUTHENTICATION_AGE_SECONDS:
        return EnrolmentEligibility.FRESH
    return EnrolmentEligibility.STALE


def require_enrolment_eligibility(connection: Connection, session: UserSession, *, now: float) -> User:
    """Returns the user of `session`. Raises PageError unless the session can enrol a first passkey."""
    match get_enrolment_eligibility(connection, session, now=now):
        case EnrolmentEligibility.FRESH:
            return users.get_user(connection, session.principal)
        case EnrolmentEligibility.HAS_PASSKEY:
            description = "You already have a passkey, and signing in cannot add another. Reload the page."
            raise PageError("has_passkey", description, status=409)
        case EnrolmentEligibility.STALE:
            description = "Your sign-in is too old to create a passkey. Reload the page, and sign in again."
            raise PageError("not_fresh", description, status=403)
        case EnrolmentEligibility.UNDATED:
            description = "Your provider did not say when you signed in. Ask whoever runs this service for an invite."
            raise PageError("not_fresh", description, status=403)


def enrol_with_invite(
    connection: Connection, invite_secret: str, passkey: Passkey, challenge: Challenge, *, now: float
) -> str:
    """Consumes the invite and stores `passkey`. Returns the secret of a new session."""
    consume_challenge(connection, challenge)
    invites.consume_invite(connection, invite_secret, passkey.principal, now=now)
    return _add_first_passkey(connection, passkey, now=now)


def enrol_with_session(
    connection: Connection, session: UserSession, passkey: Passkey, challenge: Challenge, *, now: float
) -> str:
    """Stores `passkey` and replaces `session`. Returns the secret of the new session.

    Write transactions are serialized, so the second of two concurrent enrolments sees the first one's passkey.
    """
    consume_challenge(connection, challenge)
    sessions.require_active_session(connection, session)
    sessions.delete_session(connection, session)
    require_enrolment_eligibility(connection, session, now=now)
    invites.delete_invites(connection, passkey.principal)
    return _add_first_passkey(connection, passkey, now=now)


def _add_first_passkey(connection: Connection, passkey: Passkey, *, now: float) -> str:
    passkeys.add_passkey(connection, passkey)
    return sessions.create_session(connection, passkey.principal, passkey.id, now=now)
