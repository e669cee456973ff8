"""The statements that change an approval's state."""

from sqlalchemy import ColumnElement, Connection, Update, bindparam, case, update
from sqlmodel import col

from hopseal_broker.rules.approvals import OPEN, REACHED_FROM, ApprovalState
from hopseal_broker.store.engine import change_events, rows
from hopseal_broker.store.models import Approval

_EXPIRE = (
    update(rows.get_table(Approval))
    .where(col(Approval.chain_id) == bindparam("chain"), col(Approval.state).in_(OPEN))
    .where(col(Approval.expires_at) <= bindparam("now"))
    .values(state=ApprovalState.EXPIRED)
)


def build_transition(target_state: ApprovalState, *conditions: ColumnElement[bool], **values: object) -> Update:
    """Builds an update that is conditional on the current state, so that one of two concurrent transitions fails."""
    is_unexpired = col(Approval.expires_at) > bindparam("now")
    statement = update(rows.get_table(Approval)).where(*conditions, col(Approval.state).in_(REACHED_FROM[target_state]))
    if target_state == ApprovalState.CANCELLED:
        # Expiry is persisted, so that the approval does not reopen if `now` was ahead and the clock is corrected.
        new_state = case((is_unexpired, target_state.value), else_=ApprovalState.EXPIRED.value)
        statement = statement.values(state=new_state, **values)
    else:
        statement = statement.where(is_unexpired).values(state=target_state, **values)
    return statement.returning(col(Approval.id), col(Approval.principal), col(Approval.path))


def apply_transition(connection: Connection, statement: Update, *, now: float, **parameters: str) -> bool:
    """Executes `statement` and publishes change events. Returns False if it updated no approval."""
    updated_rows = connection.execute(statement, {"now": int(now), **parameters}).all()
    topics = []
    for row in updated_rows:
        topics.append(change_events.build_approval_topic(row.id))
        topics.append(change_events.build_inbox_topic(row.principal))
    change_events.publish_events(connection, topics, now=now, approval_paths={row.id: row.path for row in updated_rows})
    return bool(updated_rows)


def transition_approvals(
    connection: Connection, target_state: ApprovalState, *conditions: ColumnElement[bool], now: float, **values: object
) -> bool:
    return apply_transition(connection, build_transition(target_state, *conditions, **values), now=now)


def expire_approvals(connection: Connection, chain_id: str, *, now: float) -> None:
    """Persists expiry, so that a replica whose clock is behind cannot redeem an amount that has been released."""
    connection.execute(_EXPIRE, {"chain": chain_id, "now": int(now)})
