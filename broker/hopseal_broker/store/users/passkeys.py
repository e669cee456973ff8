"""Users' passkeys.

Write transactions are serialized across processes, so a count that is checked here still holds at commit.
"""

from dataclasses import dataclass

from sqlalchemy import Connection, delete, func, select, update
from sqlmodel import col

from hopseal_broker.errors import PageError
from hopseal_broker.rules.approvals import ApprovalState
from hopseal_broker.store.approvals.transitions import transition_approvals
from hopseal_broker.store.audit import entries
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Approval, Passkey, User, UserSession
from hopseal_broker.store.users import sessions, users
from hopseal_broker.store.users.challenges import Challenge, consume_challenge

MAX_PASSKEYS = 10
COUNTER_REGRESSION_EVENT = "passkey_counter"


@dataclass(frozen=True, slots=True)
class Assertion:
    """A verified WebAuthn assertion. `evidence` holds what a third party needs to verify it again."""

    principal: str
    passkey_id: str
    sign_count: int
    evidence: dict[str, str]
    backup_eligible: bool = False


def has_passkey(connection: Connection, principal: str) -> bool:
    return bool(list_passkey_ids(connection, principal))


def list_passkey_ids(connection: Connection, principal: str) -> list[str]:
    return list(connection.scalars(select(col(Passkey.id)).filter_by(principal=principal)))


def find_passkey_with_owner(connection: Connection, passkey_id: str) -> tuple[Passkey, User] | None:
    passkey = rows.find_row(connection, Passkey, col(Passkey.id) == passkey_id)
    if passkey is None:
        return None
    return passkey, users.get_user(connection, passkey.principal)


def add_passkey(connection: Connection, passkey: Passkey) -> None:
    # WebAuthn §7.1: reject a known credential ID, so that one user cannot replace another's passkey.
    if not rows.insert_row_if_new(connection, passkey):
        raise PageError("passkey_refused", "This passkey is already registered. Create a new one.")


def record_passkey_use(connection: Connection, assertion: Assertion, *, now: float) -> None:
    """WebAuthn §6.1.1: a counter must increase unless it is always 0.

    A backup-eligible passkey has a counter on each device, so its regression is audited and not rejected.
    """
    key = {"id": assertion.passkey_id, "principal": assertion.principal}
    stored_count = col(Passkey.sign_count)
    stored_flag = col(Passkey.backup_eligible)
    # §6.1.3: the flag is permanent, so a copy of a device-bound key gains nothing by setting it.
    record_use = (
        update(Passkey)
        .filter_by(**key)
        .values(sign_count=assertion.sign_count, used_at=int(now))
        .values(backup_eligible=func.coalesce(stored_flag, assertion.backup_eligible))
    )
    is_valid_count = stored_count < assertion.sign_count if assertion.sign_count else stored_count == 0
    if connection.execute(record_use.where(is_valid_count)).rowcount:
        return
    previous_count = connection.scalar(select(stored_count).filter_by(**key))
    if not assertion.backup_eligible or not connection.execute(record_use.where(stored_flag.is_not(False))).rowcount:
        raise PageError("passkey_refused", "This passkey's counter did not rise, so it may have been copied.")
    entry = entries.build_entry(
        COUNTER_REGRESSION_EVENT,
        now=now,
        principal=assertion.principal,
        passkey=assertion.passkey_id,
        previous_count=previous_count,
        sign_count=assertion.sign_count,
    )
    entries.add_entries(connection, entry)


def list_passkeys(connection: Connection, principal: str) -> list[Passkey]:
    query = select(rows.get_table(Passkey)).filter_by(principal=principal)
    return rows.fetch_rows(connection, Passkey, query.order_by(col(Passkey.created_at), col(Passkey.id)))


def check_passkey_addition(connection: Connection, principal: str) -> list[str]:
    """Returns the IDs of the passkeys that can confirm an addition. Raises PageError at 0 or `MAX_PASSKEYS`."""
    passkey_ids = list_passkey_ids(connection, principal)
    if not passkey_ids:
        raise PageError("no_passkey", "A further passkey takes one that you already have.", status=403)
    if len(passkey_ids) >= MAX_PASSKEYS:
        raise PageError("too_many_passkeys", f"You can have {MAX_PASSKEYS} passkeys. Remove one first.", status=409)
    return passkey_ids


def check_passkey_removal(connection: Connection, principal: str, passkey_id: str) -> list[str]:
    """Returns the IDs of the passkeys that can confirm the removal. Another user's `passkey_id` gives 404."""
    passkey_ids = list_passkey_ids(connection, principal)
    if passkey_id not in passkey_ids:
        raise PageError("no_such_passkey", "You have no such passkey. Reload the page.", status=404)
    if len(passkey_ids) == 1:
        raise PageError("last_passkey", "This is your only passkey. Add another before you remove it.", status=409)
    return passkey_ids


def add_confirmed_passkey(
    connection: Connection,
    new_passkey: Passkey,
    session: UserSession,
    assertion: Assertion,
    challenge: Challenge,
    *,
    now: float,
) -> None:
    check_passkey_addition(connection, session.principal)
    _consume_confirmation(connection, session, assertion, challenge, now=now)
    add_passkey(connection, new_passkey)


def remove_passkey(
    connection: Connection,
    passkey_id: str,
    session: UserSession,
    assertion: Assertion,
    challenge: Challenge,
    *,
    now: float,
) -> None:
    """Deletes the passkey, cancels the unredeemed approvals that it signed, and ends its sessions."""
    check_passkey_removal(connection, session.principal, passkey_id)
    _consume_confirmation(connection, session, assertion, challenge, now=now)
    connection.execute(delete(Passkey).filter_by(id=passkey_id, principal=session.principal))
    is_signed_by_passkey = col(Approval.assertion)["credential_id"].as_string() == passkey_id
    transition_approvals(
        connection, ApprovalState.CANCELLED, col(Approval.principal) == session.principal, is_signed_by_passkey, now=now
    )
    connection.execute(delete(UserSession).filter_by(passkey_id=passkey_id, principal=session.principal))
    sessions.publish_session_change(connection, session.principal, now=now)


def _consume_confirmation(
    connection: Connection, session: UserSession, assertion: Assertion, challenge: Challenge, *, now: float
) -> None:
    """Rechecks `session` and the confirming passkey, which may have been removed since the route read them."""
    sessions.require_active_session(connection, session)
    if assertion.passkey_id not in list_passkey_ids(connection, session.principal):
        raise PageError("passkey_refused", "The passkey was refused: it is not one of yours.")
    consume_challenge(connection, challenge)
    record_passkey_use(connection, assertion, now=now)
