"""The time that clean-up and key rotation use. Their effects are irreversible, so it ignores forward clock jumps."""

import secrets
import time
from time import monotonic
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, select
from sqlmodel import col

from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import ClockReading, SigningKey

CONFIRMATION_SECONDS = 3600
JUMP_TOLERANCE_SECONDS = 5
PEER_TOLERANCE_SECONDS = 30
READING_RETENTION_SECONDS = 86400


class TrustedTime(NamedTuple):
    timestamp: float  # Never later than the wall clock.
    lag_seconds: float  # How far the wall clock is ahead of `timestamp`.
    is_confirmed: bool  # The wall clock had no jump, and no running peer was behind it, for CONFIRMATION_SECONDS.


class TrustedClock:
    """Advances with the monotonic clock from the last stored time, and adopts the wall clock once that is confirmed.

    An offset is a Unix time minus the monotonic time.
    """

    def __init__(self) -> None:
        self._worker_id = secrets.token_hex(8)
        self._trusted_offset: float | None = None
        self._wall_offset = 0.0
        self._stable_since = 0.0
        self._last_read_at = 0.0
        self._last_readings: dict[str, float] = {}

    def read_time(self, connection: Connection) -> TrustedTime:
        """Requires a write transaction: it also stores this worker's reading for its peers and successors."""
        readings = rows.fetch_rows(connection, ClockReading, select(rows.get_table(ClockReading)))
        uptime = monotonic()
        wall_time = time.time()
        offset = wall_time - uptime
        if self._trusted_offset is None:
            stored_time = _get_stored_time(connection, readings)
            self._trusted_offset = offset if wall_time - stored_time <= JUMP_TOLERANCE_SECONDS else stored_time - uptime
            self._wall_offset = offset
            self._stable_since = uptime
        elif abs(offset - self._wall_offset) > JUMP_TOLERANCE_SECONDS or self._has_slower_peer(readings, offset):
            self._wall_offset = offset
            self._stable_since = uptime
        is_confirmed = uptime - self._stable_since >= CONFIRMATION_SECONDS
        self._trusted_offset = offset if is_confirmed else min(offset, self._trusted_offset)
        self._last_readings = {reading.worker_id: reading.wall_time for reading in readings}
        self._last_read_at = uptime
        timestamp = uptime + self._trusted_offset
        is_stale = col(ClockReading.trusted_time) < timestamp - READING_RETENTION_SECONDS
        connection.execute(delete(ClockReading).where(is_stale))
        rows.upsert_row(
            connection, ClockReading(worker_id=self._worker_id, wall_time=wall_time, trusted_time=timestamp)
        )
        return TrustedTime(timestamp, wall_time - timestamp, is_confirmed)

    def _has_slower_peer(self, readings: list[ClockReading], offset: float) -> bool:
        """A reading that changed was written after the last read, so it must not be dated before that read."""
        earliest_time = self._last_read_at + offset - PEER_TOLERANCE_SECONDS
        return any(
            reading.worker_id != self._worker_id
            and reading.wall_time != self._last_readings.get(reading.worker_id)
            and reading.wall_time < earliest_time
            for reading in readings
        )


def _get_stored_time(connection: Connection, readings: list[ClockReading]) -> float:
    if readings:
        return max(reading.trusted_time for reading in readings)
    # A new or upgraded database has no reading. Its oldest key is a lower bound.
    return connection.scalar(select(func.min(col(SigningKey.signs_from)))) or 0.0
