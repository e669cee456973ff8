"""Record approvals' audit events in an append-only table, so that reopening one does not erase its decision."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_INSERT = "INSERT INTO approval_events (id, approval_id, event, at, passkey_id) "
# `assertion` is SQL NULL or JSON null unless the user approved. Both dialects extract SQL NULL from either.
_PASSKEY_ID_BY_DIALECT = {
    "sqlite": "json_extract(assertion, '$.credential_id')",
    "postgresql": "assertion ->> 'credential_id'",
}


def upgrade() -> None:
    op.create_table(
        "approval_events",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("approval_id", sa.String(), sa.ForeignKey("approvals.id"), nullable=False),
        sa.Column("event", sa.String(), nullable=False),
        sa.Column("at", sa.BigInteger(), nullable=False),
        sa.Column("passkey_id", sa.String(), nullable=True),
    )
    passkey_id = _PASSKEY_ID_BY_DIALECT[op.get_bind().dialect.name]
    for event, id_suffix, time_column, passkey_column, condition in (
        ("asked", "''", "asked_at", "NULL", "TRUE"),
        ("approved", "' ' || substr(nonce, 1, 16)", "decided_at", passkey_id, f"({passkey_id}) IS NOT NULL"),
        ("denied", "''", "decided_at", "NULL", f"({passkey_id}) IS NULL"),
        ("redeemed", "''", "redeemed_at", "NULL", "TRUE"),
    ):
        op.execute(
            f"{_INSERT} SELECT id || ' {event}' || {id_suffix}, id, '{event}', {time_column}, {passkey_column} "  # noqa: S608
            f"FROM approvals WHERE {time_column} IS NOT NULL AND {condition}"
        )
    op.create_index("ix_approval_events_approval_id", "approval_events", ["approval_id"])
    op.create_index("ix_approval_events_time", "approval_events", ["at", "id"])
