"""Detects that PostgreSQL may have lost commits.

Promotion and point-in-time recovery start a new timeline, and crash recovery does not. The database records the
timeline that it was last served on, so the first transaction on another one finds a mismatch, in any process.
"""

import logging
import time
from typing import NamedTuple

from sqlalchemy import Connection, select
from sqlmodel import col

from hopseal_broker.store.models import ServerTimeline, SigningKey
lazy from hopseal_broker.store.audit import entries
lazy from hopseal_broker.store.engine import rows  # Only a failover needs them.
lazy from hopseal_broker.store.maintenance import restore

log = logging.getLogger(__name__)

# A WAL file's name starts with the timeline. pg_control_checkpoint() reports the old one until the next checkpoint.
_TIMELINE = "('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::bigint"
_IS_SYNCHRONOUS = "current_setting('synchronous_standby_names') <> ''"
# The current timeline, or NULL if it is not the recorded one. None of these functions needs a privilege.
VERIFIED_TIMELINE_SQL = (
    f"(SELECT timeline FROM server_timeline WHERE timeline = {_TIMELINE} AND is_synchronous = ({_IS_SYNCHRONOUS}))"  # noqa: S608
)
# The receive position is NULL after a recovery from an archive alone, and ahead if replay stopped at a target.
_SERVER_STATE = f"SELECT {_TIMELINE}, {_IS_SYNCHRONOUS}, pg_last_wal_receive_lsn() <= pg_last_wal_replay_lsn()"
_REMEDIATION = (
    "Changes that this node did not receive are undone. Repeat each recent `hopseal user disable`, `agent disable`, "
    "`user invite --reset`, `agent pin` and `key rotate --now`, and ask users to check their passkeys, devices and "
    "connected accounts. Payments may have been made whose receipts are not in this database."
)


class _ServerState(NamedTuple):
    timeline: int
    is_synchronous: bool
    has_replayed_stream: bool | None


def reconcile_timeline(connection: Connection, *, synchronous_standby: bool, latest_timeline: int) -> None:
    """`connection` holds the exclusive write lock. `latest_timeline` is the highest that this process has served."""
    server = _ServerState(*connection.exec_driver_sql(_SERVER_STATE).one())
    record = connection.execute(select(rows.get_table(ServerTimeline))).one_or_none()
    previous = record.timeline if record else None
    superseded_by = record.superseded_by if record else 0
    if server.timeline < latest_timeline and superseded_by < latest_timeline:
        previous = superseded_by = latest_timeline
    if previous is None:
        # An earlier release recorded nothing, so only timeline 1 or an unused database rules out a failover.
        if server.timeline > 1 and connection.scalar(select(col(SigningKey.kid)).limit(1)):
            _record_failover(connection, None, server.timeline, is_lossless=False)
    elif previous != server.timeline:
        was_synchronous = synchronous_standby and record is not None and record.is_synchronous
        is_lossless = was_synchronous and bool(server.has_replayed_stream) and server.timeline == previous + 1
        _record_failover(connection, previous, server.timeline, is_lossless=is_lossless)
    rows.upsert_row(
        connection,
        ServerTimeline(
            id=1, timeline=server.timeline, is_synchronous=server.is_synchronous, superseded_by=superseded_by
        ),
    )


def _record_failover(connection: Connection, previous: int | None, timeline: int, *, is_lossless: bool) -> None:
    now = time.time()
    change = f"PostgreSQL is on timeline {timeline}; the previous timeline was {previous or 'not recorded'}."
    if is_lossless:
        chain_count = 0
        log.warning("%s Chains continue, because `synchronous_standby` is set.", change)
    else:
        chain_count = restore.revoke_all_authority(connection, restore.PreservedState(), by="operator", now=now)
        log.error("%s Revoking %d chains, and all sessions and invites. %s", change, chain_count, _REMEDIATION)
    entry = entries.build_entry(
        entries.OPERATOR,
        now=now,
        action="failover",
        previous_timeline=previous,
        timeline=timeline,
        chains_revoked=chain_count,
    )
    entries.add_entries(connection, entry)
