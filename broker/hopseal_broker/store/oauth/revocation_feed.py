"""The feed of revoked hops, for each audience."""

from sqlalchemy import ColumnElement, Connection, Insert, func, select
from sqlmodel import col

from hopseal_broker.store.engine import change_events, rows
from hopseal_broker.store.models import Chain, RevokedHop, TokenRecord

PAGE_SIZE = 1000
CATCH_UP_SECONDS = 3600


def build_feed_insert(dialect: str, *where: ColumnElement[bool]) -> Insert:
    """Builds an INSERT of the hops that match `where`. It includes expired hops, since a task can outlive its hop."""
    # Streams last as long as their chain, and an agent must be able to catch up after an outage.
    chain_expires_at = select(col(Chain.expires_at)).where(col(Chain.id) == col(TokenRecord.chain_id)).scalar_subquery()
    columns = (
        col(TokenRecord.id),
        col(TokenRecord.audience),
        col(TokenRecord.expires_at),
        chain_expires_at + CATCH_UP_SECONDS,
    )
    hops = select(*columns).where(col(TokenRecord.audience).is_not(None), *where)
    insert = rows.build_insert_ignoring_conflicts(dialect, RevokedHop).from_select(
        ["hop_id", "audience", "expires_at", "keep_until"], hops
    )
    return insert.returning(col(RevokedHop.audience))


def publish_revocations(connection: Connection, feed_insert: Insert, *, now: float, **parameters: str) -> None:
    """Executes `feed_insert` with `parameters`, and wakes the long polls of the affected audiences."""
    audiences = set(connection.scalars(feed_insert, parameters).all())
    change_events.publish_events(connection, map(change_events.build_feed_topic, audiences), now=now)


def list_revocations_after(
    connection: Connection, audience: str, cursor: str | None, *, now: float
) -> tuple[list[RevokedHop], str]:
    """Returns a page of entries and the next cursor.

    `cursor` identifies the last entry read. If that entry was purged or lost in a restore, the feed restarts.
    If `cursor` is None, the reader has no tasks yet, so the feed starts at the first unexpired hop.
    """
    audience_filter = col(RevokedHop.audience) == audience
    seq = col(RevokedHop.seq)
    start_seq = 0
    if cursor is None:
        is_unexpired = col(RevokedHop.expires_at) > int(now) - 60
        first_unexpired_seq = connection.scalar(select(func.min(seq)).where(audience_filter, is_unexpired))
        start_seq = first_unexpired_seq or connection.scalar(select(func.max(seq)).where(audience_filter)) or 0
    else:
        hop_id = cursor.partition(".")[2]
        last_entry = rows.find_row(connection, RevokedHop, audience_filter, col(RevokedHop.hop_id) == hop_id)
        if last_entry and _encode_cursor(last_entry) == cursor:
            start_seq = (last_entry.seq or 0) + 1
    statement = select(rows.get_table(RevokedHop)).where(audience_filter, seq >= start_seq)
    page = rows.fetch_rows(connection, RevokedHop, statement.order_by(seq).limit(PAGE_SIZE))
    if page:
        return page, _encode_cursor(page[-1])
    if cursor and start_seq:
        return page, cursor
    return page, "start"


def _encode_cursor(entry: RevokedHop) -> str:
    return f"{entry.seq}.{entry.hop_id}"
