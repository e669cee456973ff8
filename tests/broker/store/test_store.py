"""Durability, the schema, and what the database stores."""

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlmodel import SQLModel

from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.signing import decode_claims


def run_sql(broker, statement):
    with broker.broker.store.database.begin_transaction() as connection:
        result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


@pytest.mark.both_databases
async def test_the_migration_builds_the_tables_that_the_code_declares(broker):
    with broker.broker.store.database.open_connection() as connection:
        assert compare_metadata(MigrationContext.configure(connection), SQLModel.metadata) == []


async def test_sqlite_syncs_every_commit_and_keeps_its_file_private(broker, tmp_path):
    assert run_sql(broker, "SELECT * FROM pragma_journal_mode, pragma_synchronous") == [("wal", 2)]
    assert (tmp_path / "hopseal.db").stat().st_mode & 0o077 == 0


async def test_no_token_is_issued_when_its_record_cannot_be_written(oauth, broker):
    chain = await oauth.create_chain()
    run_sql(broker, "ALTER TABLE tokens RENAME TO renamed")
    for response in (await oauth.start(), await oauth.exchange("travel", chain["travel"], "booking")):
        assert_oauth_error(response, "temporarily_unavailable", "database", 503)
    run_sql(broker, "ALTER TABLE renamed RENAME TO tokens")
    assert_success(await oauth.exchange("travel", chain["travel"], "booking"))


@pytest.mark.both_databases
async def test_a_token_without_a_record_is_rejected(oauth, broker):
    token = assert_success(await oauth.start())["access_token"]
    run_sql(broker, f"DELETE FROM tokens WHERE id = '{decode_claims(token)['jti']}'")
    assert_oauth_error(await oauth.exchange("travel", token, "booking"), "invalid_request", "revoked")


@pytest.mark.both_databases
async def test_purge_deletes_replay_records_and_retains_history(oauth, broker, advance_clock, purge_expired_rows):
    await oauth.create_approval()
    advance_clock(7200)
    await purge_expired_rows()
    row_counts = {
        name: run_sql(broker, f"SELECT count(*) FROM {name}")[0][0] for name in ("spent", "tokens", "approvals")
    }
    assert row_counts == {"spent": 0, "tokens": 4, "approvals": 1}


async def test_the_database_files_contain_no_usable_secret(oauth, alice, tmp_path):
    chain = await oauth.create_chain()
    approval = await oauth.create_approval(chain=chain)
    code = (await alice.allow(oauth.build_authorize_url())).partition("code=")[2][:43]
    database_bytes = b"".join(path.read_bytes() for path in tmp_path.glob("hopseal.db*"))
    assert b"corp|alice" in database_bytes
    for secret in (*chain.values(), approval["auth_req_id"], code, "PRIVATE KEY"):
        assert secret.encode() not in database_bytes
