"""Stores and rotates the broker's signing keys. Private keys are stored encrypted."""

from collections.abc import Callable

from sqlalchemy import Connection, delete, select, update
from sqlmodel import col

from hopseal_broker.rules import key_rotation
from hopseal_broker.store.engine import change_events, rows
from hopseal_broker.store.maintenance.clock import TrustedClock
from hopseal_broker.store.models import Approval, SigningKey

MAX_CLOCK_LAG_SECONDS = 60
RECEIPT_BATCH_SIZE = 200  # Small, so that a running broker does not wait long for the write lock.

KeyFactory = Callable[[float], SigningKey]  # Takes the time from which the key signs.


def list_signing_keys(connection: Connection) -> list[SigningKey]:
    """Returns all keys, oldest first."""
    return rows.fetch_rows(
        connection, SigningKey, select(rows.get_table(SigningKey)).order_by(col(SigningKey.signs_from))
    )


def ensure_signing_key(connection: Connection, generate_key: KeyFactory, *, now: float) -> list[SigningKey]:
    """Generates a key if the database has none, and returns all keys."""
    if not list_signing_keys(connection):
        rows.insert_row(connection, generate_key(now))
    return list_signing_keys(connection)


def rotate_keys(connection: Connection, generate_key: KeyFactory, *, days: int, now: float) -> list[SigningKey]:
    """Publishes the next key if it is due, erases private keys that no longer sign, and returns all keys."""
    keys = list_signing_keys(connection)
    start_times = [key.signs_from for key in keys]
    states = key_rotation.compute_key_states(start_times, now=now)
    if "next" not in states and key_rotation.is_rotation_due(start_times, days=days, now=now):
        rows.insert_row(connection, generate_key(now + key_rotation.LEAD_SECONDS))
        change_events.publish_events(connection, [change_events.KEYS_TOPIC], now=now)
    # Erasure is delayed, because a replica whose clock is behind still signs with the previous key.
    delayed_states = key_rotation.compute_key_states(start_times, now=now - key_rotation.LEAD_SECONDS)
    for key, state in zip(keys, delayed_states, strict=True):
        if key.sealed and state in ("verifying", "retired"):
            connection.execute(update(SigningKey).filter_by(kid=key.kid).values(sealed=None))
    return list_signing_keys(connection)


def rotate_on_schedule(
    connection: Connection, generate_key: KeyFactory, clock: TrustedClock, *, days: int
) -> list[SigningKey]:
    """Calls `rotate_keys`, unless the wall clock is over `MAX_CLOCK_LAG_SECONDS` ahead of the trusted time."""
    trusted_time = clock.read_time(connection)
    if trusted_time.lag_seconds > MAX_CLOCK_LAG_SECONDS:
        return list_signing_keys(connection)
    if trusted_time.is_confirmed:
        _reset_future_start_time(connection, now=trusted_time.timestamp)
    return rotate_keys(connection, generate_key, days=days, now=trusted_time.timestamp)


def _reset_future_start_time(connection: Connection, *, now: float) -> None:
    """A key that a command created during a clock jump would otherwise postpone every later rotation."""
    *earlier_keys, newest_key = list_signing_keys(connection)
    if newest_key.signs_from > now + 2 * key_rotation.LEAD_SECONDS and all(
        key.signs_from <= now for key in earlier_keys
    ):
        signs_from = now + key_rotation.LEAD_SECONDS if earlier_keys else now
        connection.execute(update(SigningKey).filter_by(kid=newest_key.kid).values(signs_from=signs_from))


def replace_all_keys(connection: Connection, generate_key: KeyFactory, *, now: float) -> list[SigningKey]:
    """Deletes all keys and generates one, after a compromise. An old backup may contain any earlier private key."""
    connection.execute(delete(SigningKey))
    change_events.publish_events(connection, [change_events.KEYS_TOPIC], now=now)
    return ensure_signing_key(connection, generate_key, now=now)


def sign_receipt_batch(connection: Connection, sign_receipt: Callable[[str], str], *, after: str) -> str | None:
    """Signs one batch of receipts with IDs above `after`. Returns the last ID, or None if there were none."""
    select_receipts = select(col(Approval.id), col(Approval.receipt)).where(col(Approval.receipt).is_not(None))
    statement = select_receipts.where(col(Approval.id) > after).order_by(col(Approval.id)).limit(RECEIPT_BATCH_SIZE)
    batch = connection.execute(statement).all()
    for row in batch:
        connection.execute(update(Approval).filter_by(id=row.id).values(receipt=sign_receipt(row.receipt)))
    return batch[-1].id if batch else None
