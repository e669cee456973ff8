"""Deleting expired rows, and history that is past its retention period."""

from sqlalchemy import Connection, delete, select
from sqlmodel import col

from hopseal_broker.rules.ids import compute_id_lower_bound
from hopseal_broker.store.approvals import approval_secrets
from hopseal_broker.store.audit import entries
from hopseal_broker.store.models import (
    AuditEntry,
    AuthRequest,
    Chain,
    Code,
    Event,
    Invite,
    PushedRequest,
    ReceiptGap,
    ReplayRecord,
    Revocation,
    RevokedHop,
    TokenRecord,
    UserSession,
)

# A request that passed its time check may not be committed yet, and replicas' clocks differ.
MARGIN_SECONDS = 60
BATCH_SIZE = 2000


def delete_expired_rows(connection: Connection, *, now: float) -> None:
    approval_secrets.erase_expired_secrets(connection, now=now)
    for model, expiry_column in (
        (Event, Event.at),
        (Code, Code.keep_until),
        (PushedRequest, PushedRequest.expires_at),
        (RevokedHop, RevokedHop.keep_until),
        (Invite, Invite.expires_at),
        (UserSession, UserSession.expires_at),
    ):
        connection.execute(delete(model).where(col(expiry_column) < int(now) - MARGIN_SECONDS))


def delete_expired_replay_keys(connection: Connection, *, after: str, now: float) -> str | None:
    """Deletes the expired replay keys in one key range. Returns the next `after`, or None at the end.

    It scans by key, because an index on the expiry time would slow every hop.
    """
    key = col(ReplayRecord.key)
    last_key = connection.scalar(select(key).where(key > after).order_by(key).offset(BATCH_SIZE).limit(1))
    expired = delete(ReplayRecord).where(key > after, col(ReplayRecord.until) < int(now) - MARGIN_SECONDS)
    connection.execute(expired if last_key is None else expired.where(key <= last_key))
    return last_key


def delete_old_history(connection: Connection, *, before: float) -> bool:
    """Deletes one batch of the errors, auth_req_ids and chains without approvals that are older than `before`.

    Returns True if more may remain.
    """
    error_ids = (
        select(col(AuditEntry.id))
        .filter_by(event=entries.REFUSED)
        .where(col(AuditEntry.id) < compute_id_lower_bound(before))
    )
    deleted_count = connection.execute(
        delete(AuditEntry).where(col(AuditEntry.id).in_(error_ids.limit(BATCH_SIZE)))
    ).rowcount
    # An auth_req_id outlasts its chain, so that an agent that was down can still list its receipt.
    old_requests = select(col(AuthRequest.digest)).where(col(AuthRequest.keep_until) < int(before)).limit(BATCH_SIZE)
    deleted_count += connection.execute(delete(AuthRequest).where(col(AuthRequest.digest).in_(old_requests))).rowcount
    expired_chain_ids = select(col(Chain.id)).filter_by(is_kept=False).where(col(Chain.expires_at) < int(before))
    chain_ids = connection.scalars(expired_chain_ids.order_by(col(Chain.expires_at)).limit(BATCH_SIZE // 10)).all()
    token_ids = select(col(TokenRecord.id)).where(col(TokenRecord.chain_id).in_(chain_ids)).limit(BATCH_SIZE)
    if connection.execute(delete(TokenRecord).where(col(TokenRecord.id).in_(token_ids))).rowcount < BATCH_SIZE:
        connection.execute(delete(Revocation).where(col(Revocation.chain_id).in_(chain_ids)))
        connection.execute(delete(ReceiptGap).where(col(ReceiptGap.chain_id).in_(chain_ids)))
        connection.execute(delete(Chain).where(col(Chain.id).in_(chain_ids)))
    return bool(deleted_count or chain_ids)
