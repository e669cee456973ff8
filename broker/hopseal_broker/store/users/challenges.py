"""Single-use WebAuthn challenges and OAuth `state` values."""

from dataclasses import dataclass

from sqlalchemy import Connection

from hopseal_broker.errors import PageError
from hopseal_broker.store.oauth import replay_cache


@dataclass(frozen=True, slots=True)
class Challenge:
    """A random base64url value. It is stored only when consumed, to prevent replay until `expires_at`."""

    value: str
    expires_at: int


def consume_challenge(connection: Connection, challenge: Challenge) -> None:
    if not replay_cache.consume_keys(connection, {f"challenge {challenge.value}": challenge.expires_at}):
        raise PageError("stale_challenge", "This passkey prompt was already answered. Try again.")


def try_consume_state(connection: Connection, state: Challenge) -> bool:
    """Records the `state` of an authorization request as used. Returns False if it already was."""
    return bool(replay_cache.consume_keys(connection, {f"state {state.value}": state.expires_at}))
