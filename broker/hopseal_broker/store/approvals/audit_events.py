"""The append-only record of each approval's request, decisions and redemption.

Append an event in the transaction that makes the transition. Like approvals, events are never deleted.
"""

from functools import cache

from sqlalchemy import Connection, Insert

from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Approval, ApprovalEvent

# These are stored, and `hopseal audit` prints them.
REQUESTED = "asked"
APPROVED = "approved"
DENIED = "denied"
REDEEMED = "redeemed"

_NONCE_PREFIX_LENGTH = 16


def append_event(connection: Connection, approval_id: str, event: str, *, now: float) -> None:
    """Appends an event that occurs at most once per approval."""
    _insert_event(connection, f"{approval_id} {event}", approval_id, event, passkey_id=None, now=now)


def append_approved_event(connection: Connection, approval: Approval, passkey_id: str, *, now: float) -> None:
    """Appends an `approved` event. A reopened approval has one for each nonce that the user signed."""
    event_id = f"{approval.id} {APPROVED} {approval.nonce[:_NONCE_PREFIX_LENGTH]}"
    _insert_event(connection, event_id, approval.id, APPROVED, passkey_id=passkey_id, now=now)


def _insert_event(
    connection: Connection, event_id: str, approval_id: str, event: str, *, passkey_id: str | None, now: float
) -> None:
    values = {"id": event_id, "approval_id": approval_id, "event": event, "at": int(now), "passkey_id": passkey_id}
    connection.execute(_build_insert(connection.dialect.name), values)


@cache
def _build_insert(dialect: str) -> Insert:
    return rows.build_insert_ignoring_conflicts(dialect, ApprovalEvent)
