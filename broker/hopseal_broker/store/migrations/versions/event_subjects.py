"""Name the approval that a change event is about, for the approval feed."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("events", sa.Column("subject", sa.String(), nullable=True))
    has_subject = sa.text("subject IS NOT NULL")
    op.create_index(
        "ix_events_subjects", "events", ["topic", "seq"], sqlite_where=has_subject, postgresql_where=has_subject
    )
