"""Writing audit entries. `query` reads them, merged with the events of other tables."""

from typing import Any

from sqlalchemy import Connection, select
from sqlmodel import col

from hopseal_broker.rules.ids import generate_id
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import AuditEntry

# These are stored, and `hopseal audit` prints them.
REFUSED = "refused"
OPERATOR = "operator"
CONFIG = "config"


def build_entry(
    event: str,
    *,
    now: float,
    principal: str | None = None,
    agent: str | None = None,
    chain_id: str | None = None,
    **attributes: Any,
) -> AuditEntry:
    attributes = {name: value for name, value in attributes.items() if value is not None}
    return AuditEntry(
        id=generate_id(now),
        at=int(now),
        event=event,
        principal=principal,
        agent=agent,
        chain_id=chain_id,
        facts=attributes,
    )


def add_entries(connection: Connection, *entries: AuditEntry) -> None:
    """Skips entries that already exist, because the caller may be retrying an unconfirmed commit."""
    connection.execute(
        rows.build_insert_ignoring_conflicts(connection.dialect.name, AuditEntry),
        [rows.get_column_values(entry) for entry in entries],
    )


def record_config_version(connection: Connection, version: str, *, now: float) -> None:
    """Records `version` once per config change, regardless of how many workers load it."""
    latest_query = select(col(AuditEntry.facts)).filter_by(event=CONFIG).order_by(col(AuditEntry.id).desc()).limit(1)
    if connection.scalar(latest_query) != {"version": version}:
        add_entries(connection, build_entry(CONFIG, now=now, version=version))
