"""Users' OAuth grants at third-party services."""

import secrets
from typing import Literal

from sqlalchemy import Connection, delete, select, update
from sqlmodel import col

from hopseal.wire.authorization_details import Account
from hopseal_broker.errors import PageError
from hopseal_broker.rules import approvals as rules
from hopseal_broker.store.engine import change_events, rows
from hopseal_broker.store.models import Approval, ConnectionGrant, UserSession
from hopseal_broker.store.users import sessions
from hopseal_broker.store.users.challenges import Challenge, try_consume_state

REFRESH_LOCK_SECONDS = 30  # Exceeds the refresh timeout, so the lock expires only if its worker died.


def get_grant(connection: Connection, principal: str, name: str) -> ConnectionGrant | None:
    return rows.find_row(
        connection,
        ConnectionGrant,
        col(ConnectionGrant.principal) == principal,
        col(ConnectionGrant.connection) == name,
    )


def find_covering_grant(connection: Connection, principal: str, account: Account) -> ConnectionGrant | None:
    grant = get_grant(connection, principal, account.connection)
    return grant if grant and _covers_scope(grant, account) else None


def get_connect_reason(
    connection: Connection, principal: str, account: Account
) -> Literal["missing", "ended", "insufficient"] | None:
    """Returns why the user must connect before approving, or None if the grant covers `account`."""
    if (grant := get_grant(connection, principal, account.connection)) is None:
        return "missing"
    if not grant.scope:
        return "ended"
    return None if _covers_scope(grant, account) else "insufficient"


def _covers_scope(grant: ConnectionGrant, account: Account) -> bool:
    return set(account.scope.split()) <= set(grant.scope.split())


def list_grants(connection: Connection, principal: str) -> list[ConnectionGrant]:
    query = select(rows.get_table(ConnectionGrant)).filter_by(principal=principal)
    return rows.fetch_rows(connection, ConnectionGrant, query.order_by(col(ConnectionGrant.connection)))


def save_grant(
    connection: Connection, grant: ConnectionGrant, session: UserSession, *, state: Challenge, now: float
) -> None:
    sessions.require_active_session(connection, session)
    if not try_consume_state(connection, state):
        raise PageError("stale_connection", "This was already finished. Try again.")
    rows.upsert_row(connection, grant)
    _update_pending_approvals(connection, grant, now=now)
    change_events.publish_events(connection, [change_events.build_inbox_topic(grant.principal)], now=now)


def _update_pending_approvals(connection: Connection, grant: ConnectionGrant, *, now: float) -> None:
    """Shows the new grant's wider scope before the user signs. The new nonce invalidates a page that lacked it."""
    pending = select(rows.get_table(Approval)).filter_by(principal=grant.principal, state=rules.ApprovalState.PENDING)
    for approval in rows.fetch_rows(connection, Approval, pending.where(col(Approval.expires_at) > int(now))):
        if not isinstance(account := approval.requested_details, Account) or account.connection != grant.connection:
            continue
        wider_scope = grant.wider_scope if {*(grant.wider_scope or "").split()} - {*account.scope.split()} else None
        if wider_scope != approval.wider_scope:
            nonce = rules.build_nonce(secrets.token_urlsafe(32), approval.binding_message, wider_scope)
            update_if_unchanged = update(Approval).filter_by(
                id=approval.id, nonce=approval.nonce, state=rules.ApprovalState.PENDING
            )
            connection.execute(update_if_unchanged.values(nonce=nonce, wider_scope=wider_scope))


def mark_ended(connection: Connection, grant: ConnectionGrant, empty_ciphertext: str, *, now: float) -> None:
    """Erases the credential. The row remains, with no scope, so that the pages can say why to connect again."""
    statement = update(ConnectionGrant).filter_by(principal=grant.principal, id=grant.id)
    connection.execute(statement.values(sealed=empty_ciphertext, scope="", wider_scope=None))
    change_events.publish_events(connection, [change_events.build_inbox_topic(grant.principal)], now=now)


def remove_grant(connection: Connection, grant: ConnectionGrant, *, now: float) -> None:
    connection.execute(delete(ConnectionGrant).filter_by(principal=grant.principal, id=grant.id))
    change_events.publish_events(connection, [change_events.build_inbox_topic(grant.principal)], now=now)


def acquire_refresh_lock(connection: Connection, grant: ConnectionGrant, *, now: float) -> ConnectionGrant | None:
    """Returns the current grant, or None if it is locked or deleted. A rotating refresh token is single-use."""
    update_if_unlocked = (
        update(ConnectionGrant)
        .filter_by(principal=grant.principal, id=grant.id)
        .where(col(ConnectionGrant.busy_until) <= now)
    )
    is_acquired = connection.execute(update_if_unlocked.values(busy_until=now + REFRESH_LOCK_SECONDS)).rowcount
    return get_grant(connection, grant.principal, grant.connection) if is_acquired else None


def update_grant(connection: Connection, grant: ConnectionGrant) -> bool:
    """Stores the grant's credential and scopes. Returns False if the grant was deleted."""
    statement = update(ConnectionGrant).filter_by(principal=grant.principal, id=grant.id)
    update_credential = statement.values(sealed=grant.sealed, scope=grant.scope, wider_scope=grant.wider_scope)
    return bool(connection.execute(update_credential).rowcount)


def release_refresh_lock(connection: Connection, grant: ConnectionGrant) -> None:
    statement = update(ConnectionGrant).filter_by(principal=grant.principal, id=grant.id)
    connection.execute(statement.values(busy_until=0, failure_count=grant.failure_count, retry_at=grant.retry_at))
