"""The amount of a chain's budget that its approvals have redeemed or reserved."""

from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, select
from sqlmodel import col

from hopseal_broker.rules.approvals import OPEN, ApprovalState
from hopseal_broker.store.models import Approval

# Takes the bind parameter `now`.
COUNTS_AGAINST_BUDGET = (col(Approval.state) == ApprovalState.REDEEMED) | (
    col(Approval.state).in_(OPEN) & (col(Approval.expires_at) > bindparam("now"))
)
_SUM_BASE = 10**9
# SQLite's sum() fails past 64 bits, which ten of the largest amounts reach. `combine_sums` joins the two parts.
UNIT_SUMS = (
    func.sum(col(Approval.minor_units) // _SUM_BASE).label("high_units"),
    func.sum(col(Approval.minor_units) % _SUM_BASE).label("low_units"),
)
_SELECT_COMMITTED = select(*UNIT_SUMS).where(col(Approval.chain_id) == bindparam("chain_id"), COUNTS_AGAINST_BUDGET)


def sum_committed_units(connection: Connection, chain_id: str, *, now: float) -> int:
    """Returns the minor units of redeemed and open approvals. Every other state releases its amount."""
    return combine_sums(connection.execute(_SELECT_COMMITTED, {"chain_id": chain_id, "now": int(now)}).one())


def combine_sums(row: Row[*tuple[Any, ...]]) -> int:
    return int(row.high_units or 0) * _SUM_BASE + int(row.low_units or 0)
