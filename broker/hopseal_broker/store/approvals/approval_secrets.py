"""The encrypted secrets that a redemption releases. They are stored only while they can be collected."""

from sqlalchemy import Connection, delete, exists, select, update
from sqlmodel import col

from hopseal_broker.rules.approvals import ApprovalState
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Approval, ApprovalSecret

# An HKDF input. Changing the text makes stored secrets undecryptable.
APPROVAL_SECRETS_PURPOSE = "secrets of approval {approval_id}"


def build_encryption_purpose(approval_id: str) -> str:
    return APPROVAL_SECRETS_PURPOSE.format(approval_id=approval_id)


def save_secrets(connection: Connection, approval_id: str, ciphertext: str | None, *, expires_at: int) -> None:
    """If `ciphertext` is None, only updates the expiry of any stored secrets."""
    if ciphertext:
        rows.upsert_row(connection, ApprovalSecret(approval_id=approval_id, sealed=ciphertext, keep_until=expires_at))
    else:
        connection.execute(update(ApprovalSecret).filter_by(approval_id=approval_id).values(keep_until=expires_at))


def get_secrets(connection: Connection, approval_id: str, *, now: float) -> str | None:
    query = select(col(ApprovalSecret.sealed)).filter_by(approval_id=approval_id)
    return connection.scalar(query.where(col(ApprovalSecret.keep_until) > int(now)))


def erase_expired_secrets(connection: Connection, *, now: float) -> None:
    is_cancelled = exists().where(
        col(Approval.id) == col(ApprovalSecret.approval_id), col(Approval.state) == ApprovalState.CANCELLED
    )
    connection.execute(delete(ApprovalSecret).where((col(ApprovalSecret.keep_until) <= int(now)) | is_cancelled))
