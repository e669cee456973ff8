"""Chains that may have had a redemption that a rollback lost. Their receipt lists may be incomplete."""

from sqlalchemy import Connection, exists, func, insert, select
from sqlmodel import col

from hopseal_broker.errors import InvalidGrant
from hopseal_broker.store.models import Approval, Chain, ReceiptGap, Revocation, TokenRecord

_CLOCK_SKEW_SECONDS = 60


def record_gaps(connection: Connection, *, now: float) -> None:
    """Records each chain that was live at the database's last known activity, even if it has expired since."""
    last_activity = min(int(now), connection.scalar(select(func.max(col(Chain.started_at)))) or 0)
    chain_ids = select(col(Chain.id)).where(
        col(Chain.expires_at) > last_activity - _CLOCK_SKEW_SECONDS,
        ~exists().where(col(Revocation.target) == col(Chain.id)),
        ~exists().where(col(ReceiptGap.chain_id) == col(Chain.id)),
    )
    connection.execute(insert(ReceiptGap).from_select(["chain_id"], chain_ids))


def check_receipts_complete(connection: Connection, model: type[Approval | TokenRecord], record_id: str) -> None:
    chain_id = select(col(model.chain_id)).where(col(model.id) == record_id)
    if connection.scalar(select(col(ReceiptGap.chain_id)).where(col(ReceiptGap.chain_id).in_(chain_id))):
        raise InvalidGrant(
            "The broker's database was rolled back during this token's chain, so its outcome is unknown.",
        )
