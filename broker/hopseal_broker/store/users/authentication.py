"""Transaction functions that exchange a verified credential for a session."""

from sqlalchemy import Connection

from hopseal.wire.jose import CLOCK_LEAD
from hopseal_broker.errors import PageError
from hopseal_broker.store.oauth import revocations
from hopseal_broker.store.users import passkeys, sessions, users
from hopseal_broker.store.users.challenges import Challenge, consume_challenge, try_consume_state
from hopseal_broker.store.users.passkeys import Assertion
from hopseal_broker.store.users.users import Identity


def sign_in_with_passkey(connection: Connection, assertion: Assertion, challenge: Challenge, *, now: float) -> str:
    """Consumes `challenge`, and returns the secret of a new session."""
    consume_challenge(connection, challenge)
    passkeys.record_passkey_use(connection, assertion, now=now)
    return sessions.create_session(connection, assertion.principal, assertion.passkey_id, now=now)


def sign_in_with_provider(connection: Connection, identity: Identity, state: Challenge, *, now: float) -> str:
    """Consumes the authorization request's `state`, and returns the secret of a new session."""
    if not try_consume_state(connection, state):
        raise PageError("stale_sign_in", "This sign-in was already finished. Try again.")
    users.ensure_user(connection, identity.principal, now=now)
    users.update_profile(connection, identity)
    revocations.require_enabled(connection, identity.principal)
    _require_authentication_after_cutoff(connection, identity)
    authenticated_at = identity.authenticated_at
    if authenticated_at is None and identity.assume_fresh:
        authenticated_at = int(now)
    return sessions.create_session(connection, identity.principal, None, authenticated_at=authenticated_at, now=now)


def _require_authentication_after_cutoff(connection: Connection, identity: Identity) -> None:
    """Rejects a provider session that predates a reset, because a lost device may still hold it.

    The provider's clock may be ahead by `CLOCK_LEAD`. A token without auth_time counts as predating the reset.
    """
    cutoff_time = users.get_cutoff_time(connection, identity.principal)
    if cutoff_time is not None and (identity.authenticated_at or 0) <= cutoff_time + CLOCK_LEAD:
        description = (
            "Your account was reset, and your provider did not confirm a later sign-in. "
            "Sign out there and try again, or use your invite or passkey."
        )
        raise PageError("not_fresh", description, status=403)
