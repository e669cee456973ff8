"""The queue of push notifications, with one row for each approval and destination."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from sqlalchemy import Connection, bindparam, delete, func, select, update
from sqlmodel import col

from hopseal_broker.config import Notify
from hopseal_broker.rules.approvals import ApprovalState, compute_state
from hopseal_broker.store.engine import change_events, rows
from hopseal_broker.store.models import Approval, Device, Push, User, VapidKey

TOPIC = "pushes"
CLAIM_SECONDS = 30
BURST_SECONDS = 10
MAX_PER_DESTINATION = 8  # Concurrent deliveries per worker, so that a slow destination cannot starve the others.

_DEVICE_IDS = select(col(Device.id)).filter_by(principal=bindparam("principal"))
_EMAIL = select(col(User.email)).filter_by(principal=bindparam("principal"))


@dataclass(frozen=True, slots=True)
class Claim:
    """A push that one worker holds exclusively for CLAIM_SECONDS."""

    approval_id: str
    destination: str
    attempt: int
    principal: str
    asker: str
    expires_at: int
    email: str | None
    subscription: str | None  # Encrypted. None unless the destination is one of this user's devices.
    approval_ids: tuple[str, ...]  # Every approval that this push covers, starting with `approval_id`.


def ensure_vapid_key(connection: Connection, create_encrypted_key: Callable[[], str]) -> str:
    rows.insert_row_if_new(connection, VapidKey(id=1, sealed=create_encrypted_key()))
    return connection.execute(select(col(VapidKey.sealed))).scalar_one()


def _compute_due_time(connection: Connection, approval: Approval, *, now: float) -> float:
    """A push is immediate, unless its agent has just abandoned a request to this user.

    `max_pending` bounds the other requests, but not a loop that withdraws each one. Those pushes wait for the next
    multiple of BURST_SECONDS, where the withdrawn ones are dropped and the pending ones are sent as one.
    """
    abandoned = (
        select(col(Approval.id))
        .filter_by(principal=approval.principal, asker=approval.asker)
        .where(col(Approval.asked_at) > int(now) - BURST_SECONDS)
        .where((col(Approval.state) == ApprovalState.CANCELLED) | (col(Approval.expires_at) <= int(now)))
    )
    if connection.scalar(abandoned.limit(1)) is None:
        return now
    # A short-lived approval is notified while half of its lifetime remains.
    return min((now // BURST_SECONDS + 1) * BURST_SECONDS, (now + approval.expires_at) / 2)


def enqueue_notifications(connection: Connection, approval: Approval, notify: Notify, *, now: float) -> None:
    parameters = {"principal": approval.principal}
    destinations = list(connection.scalars(_DEVICE_IDS, parameters))
    destinations += notify.list_urls(approval.principal, connection.scalar(_EMAIL, parameters))
    if not destinations:
        return
    due_at = _compute_due_time(connection, approval, now=now)
    for destination in destinations:
        rows.insert_row(connection, Push(approval_id=approval.id, destination=destination, due_at=due_at))
    change_events.publish_events(connection, [TOPIC], now=now)


def delete_notifications(connection: Connection, approval_id: str) -> None:
    connection.execute(delete(Push).filter_by(approval_id=approval_id))


def get_next_due_time(connection: Connection, in_flight: Mapping[str, int]) -> float | None:
    """`in_flight` is this worker's count of in-flight deliveries for each destination."""
    return connection.scalar(
        select(func.min(col(Push.due_at))).where(col(Push.destination).not_in(_list_saturated_destinations(in_flight)))
    )


def claim_notifications(connection: Connection, in_flight: Mapping[str, int], *, limit: int, now: float) -> list[Claim]:
    """Claims due pushes by postponing `due_at`, so a claim expires without cleanup. Writes are serialized."""
    due_query = (
        select(rows.get_table(Push), col(Approval.principal), col(Approval.asker), col(Approval.expires_at))
        .add_columns(col(Approval.state), col(User.email), col(Device.sealed))
        .join_from(Push, Approval, col(Approval.id) == col(Push.approval_id))
        .outerjoin(User, col(User.principal) == col(Approval.principal))
        .outerjoin(Device, (col(Device.id) == Push.destination) & (col(Device.principal) == Approval.principal))
        .where(col(Push.due_at) <= now, col(Push.destination).not_in(_list_saturated_destinations(in_flight)))
    )
    claims: dict[tuple[object, ...], Claim] = {}
    delivery_counts = Counter(in_flight)
    for row in connection.execute(due_query.order_by(col(Push.due_at)).limit(limit)).all():
        key = {"approval_id": row.approval_id, "destination": row.destination}
        attempt = row.attempts + 1
        # Rows that were deferred together have equal due times, and are claimed and retried together.
        group = (row.destination, row.principal, row.asker, row.due_at, attempt)
        if compute_state(row.state, expires_at=row.expires_at, now=now) != ApprovalState.PENDING:
            connection.execute(delete(Push).filter_by(**key))
        elif group in claims or delivery_counts[row.destination] < MAX_PER_DESTINATION:
            connection.execute(update(Push).filter_by(**key).values(attempts=attempt, due_at=now + CLAIM_SECONDS))
            if group in claims:
                claim = claims[group]
                claims[group] = replace(
                    claim,
                    approval_ids=(*claim.approval_ids, row.approval_id),
                    expires_at=max(claim.expires_at, row.expires_at),
                )
            else:
                delivery_counts[row.destination] += 1
                claims[group] = Claim(
                    approval_id=row.approval_id,
                    destination=row.destination,
                    attempt=attempt,
                    principal=row.principal,
                    asker=row.asker,
                    expires_at=row.expires_at,
                    email=row.email,
                    subscription=row.sealed,
                    approval_ids=(row.approval_id,),
                )
    return list(claims.values())


def complete_notification(connection: Connection, push: Claim, *, device_is_gone: bool) -> None:
    is_covered = col(Push.approval_id).in_(push.approval_ids)
    connection.execute(delete(Push).filter_by(destination=push.destination).where(is_covered))
    if device_is_gone:
        # Not by `original_id`: the device may have renewed its subscription while this push was in flight.
        connection.execute(delete(Device).filter_by(id=push.destination, principal=push.principal))


def schedule_retry(connection: Connection, push: Claim, *, at: float) -> None:
    """Does nothing if the claim expired and another worker has claimed the push."""
    statement = update(Push).filter_by(destination=push.destination, attempts=push.attempt)
    connection.execute(statement.where(col(Push.approval_id).in_(push.approval_ids)).values(due_at=at))


def _list_saturated_destinations(in_flight: Mapping[str, int]) -> list[str]:
    return [destination for destination, count in in_flight.items() if count >= MAX_PER_DESTINATION]
