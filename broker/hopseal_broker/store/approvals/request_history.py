"""The counts of earlier requests that the approval limits check."""

from sqlalchemy import Connection, bindparam, func, select
from sqlmodel import col

from hopseal_broker.rules.approval_limits import RequestHistory
from hopseal_broker.rules.approvals import ApprovalState
from hopseal_broker.rules.policy import Policy
from hopseal_broker.store.models import Approval

WINDOW_SECONDS = 3600

_IN_CHAIN = col(Approval.chain_id) == bindparam("chain_id")
_ON_PATH = col(Approval.path) == bindparam("path")
_IS_DENIED = (
    _IN_CHAIN,
    col(Approval.fingerprint) == bindparam("fingerprint"),
    col(Approval.state) == ApprovalState.DENIED,
)
_IS_PENDING = (_IN_CHAIN, _ON_PATH, col(Approval.state) == ApprovalState.PENDING)
_IS_IN_WINDOW = (
    col(Approval.principal) == bindparam("principal"),
    col(Approval.asked_at) > bindparam("since"),
    _ON_PATH,
    # The limit protects the user from unwanted requests, so those that they approved do not count.
    col(Approval.decided_at).is_(None) | (col(Approval.state) == ApprovalState.DENIED),
)
_COUNTS = select(
    *(
        select(func.count()).select_from(Approval).where(*conditions).scalar_subquery()
        for conditions in (_IS_DENIED, _IS_PENDING, _IS_IN_WINDOW)
    )
)
_PENDING_EXPIRIES = select(col(Approval.expires_at)).where(*_IS_PENDING).order_by(col(Approval.expires_at))
_REQUEST_TIMES = select(col(Approval.asked_at)).where(*_IS_IN_WINDOW).order_by(col(Approval.asked_at))


def read_request_history(connection: Connection, approval: Approval, policy: Policy, *, now: float) -> RequestHistory:
    parameters = {name: getattr(approval, name) for name in ("chain_id", "fingerprint", "path", "principal")}
    parameters["since"] = int(now) - WINDOW_SECONDS
    denied_count, pending_count, request_count = connection.execute(_COUNTS, parameters).one()
    pending_retry_after = 0
    hourly_retry_after = 0
    if pending_count >= policy.max_pending:
        excess = pending_count - policy.max_pending
        expires_at = connection.execute(_PENDING_EXPIRIES.offset(excess).limit(1), parameters).scalar_one()
        pending_retry_after = expires_at - int(now)
    if request_count >= policy.max_asks_per_hour:
        excess = request_count - policy.max_asks_per_hour
        requested_at = connection.execute(_REQUEST_TIMES.offset(excess).limit(1), parameters).scalar_one()
        hourly_retry_after = requested_at + WINDOW_SECONDS - int(now)
    return RequestHistory(bool(denied_count), pending_count, request_count, pending_retry_after, hourly_retry_after)
