"""Approvals' audit events are the same whether they are recorded, backfilled or derived from the approval's row."""

import pytest
from sqlalchemy import delete, select

from hopseal_broker.store import migrations
from hopseal_broker.store.audit import query
from hopseal_broker.store.models import ApprovalEvent
from tests.support.oauth_client import assert_success

pytestmark = pytest.mark.both_databases


@pytest.fixture
async def database(oauth, alice, broker):
    """A database with a redeemed, a denied and a pending approval."""
    assert_success(await oauth.redeem(await oauth.get_approval_token(alice)))
    await alice.deny((await oauth.create_approval())["url"])
    await oauth.create_approval()
    return broker.broker.store.database


def list_approval_events(database):
    return [event for event in query.iterate_events(database, query.AuditFilter()) if "approval_id" in event]


async def test_migration_backfills_the_rows_that_the_service_writes(database):
    select_events = select(ApprovalEvent).order_by(ApprovalEvent.id)
    expected_events = list_approval_events(database)
    with database.begin_transaction() as connection:
        expected_rows = connection.execute(select_events).all()
        connection.exec_driver_sql("DROP TABLE approval_events")
        connection.exec_driver_sql("DROP INDEX ix_events_subjects")
        connection.exec_driver_sql("ALTER TABLE events DROP COLUMN subject")
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '0008'")
    assert sorted(row.event for row in expected_rows) == ["approved", "asked", "asked", "asked", "denied", "redeemed"]
    assert list_approval_events(database) == expected_events

    with database.begin_transaction() as connection:
        migrations.upgrade(connection)
        assert connection.execute(select_events).all() == expected_rows
    assert list_approval_events(database) == expected_events


async def test_transition_without_a_recorded_event_is_listed(database):
    expected_events = list_approval_events(database)
    with database.begin_transaction() as connection:
        connection.execute(delete(ApprovalEvent))
    assert list_approval_events(database) == expected_events
