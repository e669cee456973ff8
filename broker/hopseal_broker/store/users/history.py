"""Paginated queries for a user's live chains and past approvals."""

from collections import Counter
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, exists, literal, select, tuple_
from sqlmodel import col

from hopseal_broker.rules.approvals import ApprovalState
from hopseal_broker.store.approvals import budgets
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Approval, Chain, Revocation, TokenRecord

MAX_PATHS = 40

_CURRENCY = rows.get_table(Approval).c.details["currency"].as_string().label("currency")
_AMOUNT_TOTALS_QUERY = (
    select(col(Approval.state), _CURRENCY, *budgets.UNIT_SUMS)
    .where(
        col(Approval.chain_id) == bindparam("chain_id"), budgets.COUNTS_AGAINST_BUDGET, col(Approval.minor_units) > 0
    )
    .group_by(col(Approval.state), "currency")
)


@dataclass(frozen=True, slots=True)
class ChainSummary:
    chain: Chain
    paths: list[list[str]]  # No path is a prefix of another.
    has_more_paths: bool
    redeemed_units: Counter[str]  # Minor units that were redeemed, by currency.
    reserved_units: Counter[str]  # Minor units of open approvals, by currency.


def list_live_chains(
    connection: Connection, principal: str, *, before: str | None, limit: int, now: float
) -> list[ChainSummary]:
    """Newest first. `before` is the ID of the previous page's last chain."""
    query = (
        select(rows.get_table(Chain))
        .filter_by(principal=principal)
        .where(col(Chain.expires_at) > int(now), ~exists().where(col(Revocation.target) == col(Chain.id)))
    )
    if before:
        query = query.where(col(Chain.id) < before)
    chains = rows.fetch_rows(connection, Chain, query.order_by(col(Chain.id).desc()).limit(limit))
    return [_summarize_chain(connection, chain, now=now) for chain in chains]


def list_past_approvals(
    connection: Connection, principal: str, *, before: Approval | None, limit: int, now: float
) -> list[Approval]:
    """Returns non-pending approvals, newest first. `before` is the previous page's last row (keyset pagination)."""
    requested_at = col(Approval.asked_at)
    approval_id = col(Approval.id)
    is_not_pending = (col(Approval.state) != ApprovalState.PENDING) | (col(Approval.expires_at) <= int(now))
    query = select(rows.get_table(Approval)).filter_by(principal=principal).where(is_not_pending)
    if before:
        cursor = tuple_(literal(before.asked_at), literal(before.id))
        query = query.where(requested_at <= before.asked_at, tuple_(requested_at, approval_id) < cursor)
    return rows.fetch_rows(connection, Approval, query.order_by(requested_at.desc(), approval_id.desc()).limit(limit))


def _summarize_chain(connection: Connection, chain: Chain, *, now: float) -> ChainSummary:
    path_query = select(col(TokenRecord.path)).filter_by(chain_id=chain.id).distinct().order_by(col(TokenRecord.path))
    paths = list(connection.scalars(path_query.limit(MAX_PATHS + 1)))
    maximal_paths = [path.split() for path in paths if not any(other.startswith(f"{path} ") for other in paths)]
    summary = ChainSummary(chain, maximal_paths, len(paths) > MAX_PATHS, Counter(), Counter())
    for row in connection.execute(_AMOUNT_TOTALS_QUERY, {"chain_id": chain.id, "now": int(now)}):
        totals = summary.redeemed_units if row.state == ApprovalState.REDEEMED else summary.reserved_units
        totals[row.currency] += budgets.combine_sums(row)
    return summary
