"""Paged queries for the receipts of redeemed approvals.

Pages are ordered by `redemption_position`, which increases with each commit. `redeemed_at` cannot order them: a
request reads the clock before it commits, and replicas' clocks differ, so a row could commit behind a cursor.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import BigInteger, Connection, Row, and_, bindparam, func, select
from sqlmodel import col

from hopseal_broker.rules.approvals import ApprovalState
from hopseal_broker.store.approvals.receipt_gaps import check_receipts_complete
from hopseal_broker.store.models import Approval, TokenRecord

PAGE_SIZE = 100
POSITIONS_PER_SECOND = 1_000_000

_POSITION = col(Approval.redemption_position)
# A broker of the previous release that is still running after the migration writes no position.
# A list for a token must include those redemptions too, because an empty list means that nothing was paid.
_POSITION_OR_TIME = func.coalesce(_POSITION, col(Approval.redeemed_at) * POSITIONS_PER_SECOND)
_AFTER = bindparam("after", type_=BigInteger)
_IS_REDEEMED_AFTER_CURSOR = and_(col(Approval.state) == ApprovalState.REDEEMED, _POSITION_OR_TIME > _AFTER)

_LAST_POSITION = select(func.max(_POSITION))
# The outer join returns no row for an unknown token, and one row of nulls for a known token with no receipts.
_BELOW_TOKEN = (
    select(_POSITION_OR_TIME, col(Approval.receipt))
    .outerjoin_from(
        TokenRecord,
        Approval,
        and_(
            col(Approval.chain_id) == col(TokenRecord.chain_id),
            col(Approval.lineage).contains(col(TokenRecord.id)),
            _IS_REDEEMED_AFTER_CURSOR,
        ),
    )
    .where(col(TokenRecord.id) == bindparam("token_id"))
    .order_by(_POSITION_OR_TIME)
    .limit(PAGE_SIZE + 1)
)
_OF_APPROVAL = select(_POSITION_OR_TIME, col(Approval.receipt)).where(col(Approval.id) == bindparam("approval_id"))
_OF_ASKER = (
    select(_POSITION, col(Approval.receipt))
    .where(col(Approval.asker) == bindparam("asker"), _POSITION > _AFTER)
    .where(col(Approval.redeemed_at) >= bindparam("since"))
    .order_by(_POSITION)
    .limit(PAGE_SIZE + 1)
)


class ReceiptPage(NamedTuple):
    receipts: list[str]
    last_position: int  # The `after` of the next page.
    has_more: bool


def get_next_position(connection: Connection, *, now: float) -> int:
    """Returns a position above every committed one. No other write transaction runs concurrently.

    It is also at least `now` in microseconds, so one index serves both `since` and the cursor, and a cursor stays
    valid after the database is restored from a backup.
    """
    return max(int(now * POSITIONS_PER_SECOND), (connection.scalar(_LAST_POSITION) or 0) + 1)


def list_below_token(connection: Connection, token_id: str, *, after: int) -> ReceiptPage | None:
    """Returns None if the hop or lease `token_id` has no record."""
    check_receipts_complete(connection, TokenRecord, token_id)
    rows = connection.execute(_BELOW_TOKEN, {"token_id": token_id, "after": after}).all()
    return _build_page(rows, after=after) if rows else None


def list_for_approval(connection: Connection, approval_id: str, *, after: int) -> ReceiptPage | None:
    """Returns None if `approval_id` has no record."""
    rows = connection.execute(_OF_APPROVAL, {"approval_id": approval_id}).all()
    if not any(receipt for _, receipt in rows):
        check_receipts_complete(connection, Approval, approval_id)
    return _build_page(rows, after=after) if rows else None


def list_for_asker(connection: Connection, asker: str, *, since: int, after: int) -> ReceiptPage:
    after = max(after, since * POSITIONS_PER_SECOND - 1)
    rows = connection.execute(_OF_ASKER, {"asker": asker, "since": since, "after": after}).all()
    return _build_page(rows, after=after)


def _build_page(rows: Sequence[Row[int | None, str | None]], *, after: int) -> ReceiptPage:
    entries = [(position, receipt) for position, receipt in rows if receipt and position and position > after]
    page = entries[:PAGE_SIZE]
    last_position = page[-1][0] if page else after
    return ReceiptPage([receipt for _, receipt in page], last_position, has_more=len(entries) > PAGE_SIZE)
