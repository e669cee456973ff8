"""The approvals whose path includes an agent: their recent changes, and their current states."""

import re
from collections.abc import Collection
from typing import NamedTuple, Self

from sqlalchemy import Connection, bindparam, func, select
from sqlmodel import col

from hopseal_broker.rules.approvals import ApprovalState, compute_state
from hopseal_broker.store.engine import change_events
from hopseal_broker.store.models import Approval, Event

PAGE_SIZE = 1000
# Events are purged after retention.MARGIN_SECONDS. The difference allows for slow commits and replicas' clock skew.
CURSOR_LIFETIME_SECONDS = 40

_CURSOR = re.compile(r"([0-9]{1,18})\.([0-9]{1,18})\.([0-9]{1,18})")
_STATUS_COLUMNS = (col(Approval.id), col(Approval.chain_id), col(Approval.state), col(Approval.expires_at))
_IS_IN_TOPIC = (col(Event.topic) == bindparam("topic"), col(Event.subject).is_not(None))
_SELECT_LAST_SEQ = select(func.max(col(Event.seq))).where(*_IS_IN_TOPIC)
_SELECT_CHANGES = (
    select(col(Event.seq))
    .add_columns(*_STATUS_COLUMNS)
    .join_from(Event, Approval, col(Event.subject) == col(Approval.id))
    .where(*_IS_IN_TOPIC, col(Event.seq) > bindparam("seq"))
    .order_by(col(Event.seq))
)
_SELECT_BY_IDS = (
    select(col(Approval.path))
    .add_columns(*_STATUS_COLUMNS)
    .where(col(Approval.id).in_(bindparam("ids", expanding=True)))
    .order_by(col(Approval.id))
)


class ApprovalStatus(NamedTuple):
    id: str
    chain_id: str
    stored_state: str
    expires_at: int

    def compute_state(self, now: float) -> ApprovalState:
        return compute_state(self.stored_state, expires_at=self.expires_at, now=now)


class Cursor(NamedTuple):
    seq: int  # Of the last event that was read, or 0 if none is retained.
    read_at: int  # Every unread event was committed after this time.
    timeline: int  # A promoted standby may reuse sequence numbers.

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _CURSOR.fullmatch(text)
        return cls(*map(int, match.groups())) if match else None

    def encode(self) -> str:
        return f"{self.seq}.{self.read_at}.{self.timeline}"


class ChangePage(NamedTuple):
    approvals: list[ApprovalStatus]
    cursor: Cursor
    has_more: bool
    has_gap: bool


def list_changes(
    connection: Connection, agent_id: str, cursor: Cursor | None, *, timeline: int, now: float
) -> ChangePage:
    """Returns the approvals that changed after `cursor`.

    If `cursor` is None, or events after it may be lost, the page has a gap and starts at the oldest retained event.
    """
    topic = change_events.build_agent_approvals_topic(agent_id)
    last_seq = connection.scalar(_SELECT_LAST_SEQ, {"topic": topic}) or 0
    has_gap = False
    if (
        cursor is None
        or cursor.timeline != timeline
        or abs(now - cursor.read_at) > CURSOR_LIFETIME_SECONDS
        or 0 < last_seq < cursor.seq  # The database was restored.
    ):
        cursor = Cursor(0, int(now), timeline)
        has_gap = True
    start_seq = cursor.seq if last_seq else 0
    events = connection.execute(_SELECT_CHANGES.limit(PAGE_SIZE), {"topic": topic, "seq": start_seq}).all()
    approvals = {event.id: ApprovalStatus(*event[1:]) for event in events}
    has_more = len(events) == PAGE_SIZE
    next_cursor = Cursor(events[-1].seq if events else start_seq, cursor.read_at if has_more else int(now), timeline)
    return ChangePage(list(approvals.values()), next_cursor, has_more, has_gap)


def list_statuses(connection: Connection, agent_id: str, approval_ids: Collection[str]) -> list[ApprovalStatus]:
    """Omits both an unknown ID and an approval whose path does not include `agent_id`."""
    approvals = connection.execute(_SELECT_BY_IDS, {"ids": list(approval_ids)})
    return [ApprovalStatus(*row[1:]) for row in approvals if agent_id in row.path.split()]
