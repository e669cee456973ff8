"""The other payments of an approval's chain. Only the principal's pages may show them: no agent may learn of them."""

from typing import NamedTuple, cast

from sqlalchemy import Connection, bindparam, case, func, select
from sqlmodel import col

from hopseal.wire.authorization_details import Payment, parse_stored_details
from hopseal_broker.rules.approvals import ApprovalState
from hopseal_broker.store.approvals.budgets import COUNTS_AGAINST_BUDGET
from hopseal_broker.store.approvals.receipts import POSITIONS_PER_SECOND
from hopseal_broker.store.models import Approval

MAX_LISTED_PAYMENTS = 3  # Of the redeemed payments, and again of the open ones, which thus cannot displace them.

_IS_REDEEMED = col(Approval.state) == ApprovalState.REDEEMED
# A redemption by a broker of the previous release has no position.
_REDEMPTION_ORDER = func.coalesce(
    col(Approval.redemption_position), col(Approval.redeemed_at) * POSITIONS_PER_SECOND, 0
)
_CANDIDATES = (
    select(
        col(Approval.id),
        col(Approval.state),
        col(Approval.expires_at),
        case((_IS_REDEEMED, 1), else_=0).label("is_redeemed"),
        _REDEMPTION_ORDER.label("redemption_order"),
    )
    .where(col(Approval.chain_id) == bindparam("chain_id"), col(Approval.id) != bindparam("approval_id"))
    # Only a payment has a positive `minor_units`.
    .where(COUNTS_AGAINST_BUDGET, col(Approval.minor_units) > 0)
    .subquery()
)
_GROUP = _CANDIDATES.c.is_redeemed
_ORDER = (_CANDIDATES.c.state == ApprovalState.PENDING, _CANDIDATES.c.redemption_order.desc(), _CANDIDATES.c.id.desc())
_RANKED = select(
    _CANDIDATES.c.id,
    func.row_number().over(partition_by=_GROUP, order_by=_ORDER).label("row_number"),
    func.count().over(partition_by=_GROUP).label("group_count"),
    func.min(_CANDIDATES.c.expires_at).over(partition_by=_GROUP).label("first_expiry"),
).subquery()
# One statement reads one snapshot, so a payment that is redeemed concurrently is in exactly one group.
_SELECT_LISTED = (
    select(col(Approval.id), col(Approval.state), col(Approval.details), col(Approval.minor_units))
    .add_columns(_RANKED.c.group_count, _RANKED.c.first_expiry)
    .join_from(_RANKED, Approval, col(Approval.id) == _RANKED.c.id)
    .where(_RANKED.c.row_number <= MAX_LISTED_PAYMENTS)
    .order_by(_RANKED.c.row_number)
)


class ListedPayment(NamedTuple):
    approval_id: str
    state: str
    requested_details: Payment
    minor_units: int  # The redeemed amount, or the requested amount while it is open.


class PaymentGroup(NamedTuple):
    payments: list[ListedPayment]  # At most MAX_LISTED_PAYMENTS.
    total_count: int


class OtherPayments(NamedTuple):
    redeemed: PaymentGroup  # The latest redemption first.
    open: PaymentGroup  # Approved before pending, then the latest request first.
    next_expiry: int | None  # When the first open payment expires, which publishes no change event.


def list_other_payments(connection: Connection, approval: Approval, *, now: float) -> OtherPayments:
    """Returns the redeemed and open payments in the chain of `approval`, on any path, except `approval` itself."""
    parameters = {"chain_id": approval.chain_id, "approval_id": approval.id, "now": int(now)}
    redeemed_payments: list[ListedPayment] = []
    open_payments: list[ListedPayment] = []
    redeemed_count = open_count = 0
    next_expiry = None
    for row in connection.execute(_SELECT_LISTED, parameters):
        payment = ListedPayment(row.id, row.state, cast(Payment, parse_stored_details(row.details)), row.minor_units)
        if row.state == ApprovalState.REDEEMED:
            redeemed_payments.append(payment)
            redeemed_count = row.group_count
        else:
            open_payments.append(payment)
            open_count = row.group_count
            next_expiry = row.first_expiry
    return OtherPayments(
        PaymentGroup(redeemed_payments, redeemed_count), PaymentGroup(open_payments, open_count), next_expiry
    )
