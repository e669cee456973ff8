"""Queries on approvals and their `auth_req_id`s. `approvals.service` combines them into transactions."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select, update
from sqlmodel import col

from hopseal.wire.authorization_details import Budget, parse_budget
from hopseal_broker.rules.approvals import ApprovalState, compute_state
from hopseal_broker.store.approvals import receipts
from hopseal_broker.store.approvals.transitions import transition_approvals
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Approval, AuthRequest, Chain

MAX_LINEAGE_LENGTH = 200  # IDs in `Approval.lineage`.

# Building a statement costs more than executing it, so those that every request and poll use are built once.
_SELECT_ALL = select(rows.get_table(Approval))
_SELECT_BY_ID = _SELECT_ALL.filter_by(id=bindparam("id"))
_SELECT_BY_REQUEST_KEY = _SELECT_ALL.filter_by(
    chain_id=bindparam("chain_id"), asker=bindparam("asker"), request_key=bindparam("request_key")
)
_SELECT_CHAIN_SUMMARY = select(col(Chain.budget), col(Chain.is_kept)).filter_by(id=bindparam("id"))
_SELECT_COUNT = select(func.count()).select_from(rows.get_table(Approval))
_SELECT_POLLED = (
    select(col(AuthRequest.approval_id), col(AuthRequest.wants_id_token))
    .add_columns(col(Approval.chain_id), col(Approval.principal), col(Approval.path))
    .add_columns(col(Approval.state), col(Approval.expires_at))
    .join_from(AuthRequest, Approval)
    .where(col(AuthRequest.digest) == bindparam("digest"), col(Approval.asker) == bindparam("asker"))
)


class PolledApproval(NamedTuple):
    """The columns that a poll needs. Thousands of long polls each hold one, so it is not the full row."""

    approval_id: str
    wants_id_token: bool
    chain_id: str
    principal: str
    path: str
    state: str
    expires_at: int

    @property
    def path_ids(self) -> list[str]:
        return self.path.split()

    def compute_state(self, now: float) -> ApprovalState:
        return compute_state(self.state, expires_at=self.expires_at, now=now)


class ChainSummary(NamedTuple):
    budget: Budget | None
    is_retained: bool


class Redemption(NamedTuple):
    idempotency_key: str
    receipt: str
    minor_units: int


def get_approval(connection: Connection, approval_id: str) -> Approval | None:
    row = connection.execute(_SELECT_BY_ID, {"id": approval_id}).mappings().first()
    return None if row is None else Approval(**row)


def reload_approval(connection: Connection, approval: Approval) -> Approval:
    return Approval(**connection.execute(_SELECT_BY_ID, {"id": approval.id}).mappings().one())


def find_by_request_key(connection: Connection, approval: Approval) -> Approval | None:
    """Returns the stored approval with the same `chain_id`, `asker` and `request_key` as `approval`."""
    if approval.request_key is None:
        return None
    parameters = {"chain_id": approval.chain_id, "asker": approval.asker, "request_key": approval.request_key}
    row = connection.execute(_SELECT_BY_REQUEST_KEY, parameters).mappings().first()
    return None if row is None else Approval(**row)


def find_by_auth_request(connection: Connection, digest: str, *, asker: str) -> PolledApproval | None:
    """Returns None both for an unknown `auth_req_id` and for another agent's."""
    row = connection.execute(_SELECT_POLLED, {"digest": digest, "asker": asker}).first()
    return None if row is None else PolledApproval(*row)


def get_chain_summary(connection: Connection, chain_id: str) -> ChainSummary:
    row = connection.execute(_SELECT_CHAIN_SUMMARY, {"id": chain_id}).one()
    return ChainSummary(parse_budget(row.budget) if row.budget else None, row.is_kept)


def list_pending_approvals(
    connection: Connection, principal: str, *, after: str, limit: int, now: float
) -> tuple[list[Approval], int]:
    """Returns the oldest `limit` pending approvals with an ID above `after`, and the total count of those."""
    conditions = (
        col(Approval.principal) == principal,
        col(Approval.state) == ApprovalState.PENDING,
        col(Approval.expires_at) > int(now),
        col(Approval.id) > after,
    )
    page = rows.fetch_rows(connection, Approval, _SELECT_ALL.where(*conditions).order_by(col(Approval.id)).limit(limit))
    if len(page) < limit:
        return page, len(page)
    total_count = connection.execute(_SELECT_COUNT.where(*conditions)).scalar_one()
    return page, max(limit, total_count)


def insert_approval(connection: Connection, approval: Approval) -> None:
    rows.insert_row(connection, approval)


def update_lineage(connection: Connection, approval_id: str, lineage_ids: Sequence[str]) -> None:
    connection.execute(update(Approval).filter_by(id=approval_id).values(lineage=" ".join(lineage_ids)))


def mark_approved(connection: Connection, approval: Approval, assertion: dict[str, str], *, now: float) -> bool:
    return _transition_if_unchanged(
        connection, approval, ApprovalState.APPROVED, now=now, decided_at=int(now), assertion=assertion
    )


def mark_denied(connection: Connection, approval_id: str, *, now: float) -> bool:
    has_id = col(Approval.id) == approval_id
    return transition_approvals(connection, ApprovalState.DENIED, has_id, now=now, decided_at=int(now))


def mark_pending(
    connection: Connection, approval: Approval, *, nonce: str, wider_scope: str | None, now: float
) -> bool:
    values = {"nonce": nonce, "wider_scope": wider_scope, "assertion": None, "decided_at": None}
    return _transition_if_unchanged(connection, approval, ApprovalState.PENDING, now=now, **values)


def mark_redeemed(connection: Connection, approval: Approval, redemption: Redemption, *, now: float) -> bool:
    return _transition_if_unchanged(
        connection,
        approval,
        ApprovalState.REDEEMED,
        now=now,
        redeemed_at=int(now),
        redemption_position=receipts.get_next_position(connection, now=now),
        **redemption._asdict(),
    )


def cancel(connection: Connection, approval_id: str, *, now: float) -> None:
    transition_approvals(connection, ApprovalState.CANCELLED, col(Approval.id) == approval_id, now=now)


def _transition_if_unchanged(
    connection: Connection, approval: Approval, target_state: ApprovalState, *, now: float, **values: object
) -> bool:
    """Returns False if the stored state forbids the transition, or the nonce changed since `approval` was read."""
    conditions = (col(Approval.id) == approval.id, col(Approval.nonce) == approval.nonce)
    return transition_approvals(connection, target_state, *conditions, now=now, **values)


def insert_auth_request(connection: Connection, auth_request: AuthRequest) -> None:
    rows.insert_row(connection, auth_request)


def consume_auth_request(connection: Connection, digest: str) -> Approval | None:
    """Consumes an `auth_req_id` and returns its approval. Returns None if it was already consumed."""
    approval_id = connection.scalar(
        update(AuthRequest)
        .where(col(AuthRequest.digest) == digest, ~col(AuthRequest.collected))
        .values(collected=True)
        .returning(col(AuthRequest.approval_id))
    )
    return None if approval_id is None else get_approval(connection, approval_id)


def reset_auth_requests(connection: Connection, approval_id: str) -> None:
    """Lets each `auth_req_id` of the approval yield another approval token."""
    connection.execute(update(AuthRequest).filter_by(approval_id=approval_id).values(collected=False))
