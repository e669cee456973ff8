"""Single use of proofs, assertions and challenges."""

from collections.abc import Mapping

from sqlalchemy import Connection

from hopseal_broker.store.engine import batch_statements
from hopseal_broker.store.models import ReplayRecord


def consume_keys(connection: Connection, keys: Mapping[str, int]) -> set[str]:
    """Records `keys`, which maps each replay key to its expiry time, and returns the keys that were unused."""
    # Sorted, so that two workers with the same keys cannot deadlock.
    rows = [{"key": key, "until": expires_at} for key, expires_at in sorted(keys.items())]
    return batch_statements.insert_new_rows(connection, ReplayRecord, rows) if rows else set()
