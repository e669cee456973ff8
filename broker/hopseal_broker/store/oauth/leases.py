"""Renews a lease while a descendant approval needs its task to continue."""

from dataclasses import replace

from sqlalchemy import Connection, bindparam, case, func, select, update
from sqlmodel import col

from hopseal_broker.rules import downscoping
from hopseal_broker.rules.approvals import ApprovalState
from hopseal_broker.rules.downscoping import Token
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Approval, TokenRecord
from hopseal_broker.store.oauth import tokens

# When the approval closed or, while it is open, will expire. Null if it was cancelled before any decision.
_APPROVAL_END = case(
    (col(Approval.state) == ApprovalState.REDEEMED, col(Approval.redeemed_at)),
    (col(Approval.state).in_((ApprovalState.DENIED, ApprovalState.CANCELLED)), col(Approval.decided_at)),
    else_=col(Approval.expires_at),
)
_LAST_APPROVAL_END = select(func.max(_APPROVAL_END)).where(
    col(Approval.chain_id) == bindparam("chain_id"), col(Approval.lineage).contains(bindparam("source_id"))
)
_EXTEND_LEASES = (
    update(rows.get_table(TokenRecord))
    .where(col(TokenRecord.id).in_(bindparam("token_ids", expanding=True)), col(TokenRecord.kind) == "lease")
    .where(col(TokenRecord.expires_at) < bindparam("new_expiry"))
    .values(expires_at=bindparam("new_expiry"), horizon=bindparam("new_expiry"))
)


def renew_lease(connection: Connection, lease: Token, *, now: float) -> Token:
    """Returns `lease` with the same ID and a new expiry, so that revoking any copy revokes all of them."""
    lineage = tokens.require_live(connection, lease).lineage.split()
    # An intermediary calls its callee before it takes a lease, so the approval is below the lease's source hop only.
    below_source = {"chain_id": lease.chain_id, "source_id": lineage[-2]}
    last_approval_end = connection.scalar(_LAST_APPROVAL_END, below_source)
    expires_at = downscoping.compute_renewed_expiry(lease, last_approval_end=last_approval_end, now=now)
    # The same approval entitles every lease above to this expiry. Extending their records keeps each lease within
    # those above it, whichever holder renews first. Their JWTs keep their `exp` until their holders renew them.
    connection.execute(_EXTEND_LEASES, {"token_ids": lineage[1:], "new_expiry": expires_at})
    return replace(lease, issued_at=int(now), expires_at=expires_at)
