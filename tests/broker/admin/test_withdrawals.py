"""Withdrawn authority stays withdrawn after a restore, a misspelt name or a clock jump."""

import contextlib
import shutil
import sqlite3
import time

import pytest
from sqlalchemy import select

from hopseal_broker.admin import backups
from hopseal_broker.broker import Broker
from hopseal_broker.errors import OperatorError
from hopseal_broker.rules.near_matches import find_near_matches
from hopseal_broker.store.engine import rows
from hopseal_broker.store.maintenance import clock
from hopseal_broker.store.models import ClockReading, ReplayRecord
from hopseal_broker.store.oauth import bulk_revocation, signing_keys
from hopseal_broker.testing.person import PageRequestRejected
from tests.broker.oauth.test_receipts_endpoint import list_receipts, request_receipts
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.processes import run_broker_command

YEAR_SECONDS = 365 * 86400


def run_script(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


async def test_restore_keeps_withdrawals_and_later_receipts(oauth, broker, alice, tmp_path):
    chain = await oauth.create_chain()
    token = await oauth.get_approval_token(alice, chain=chain)
    await run_broker_command(broker, "backup", tmp_path / "backup")
    assert_success(await oauth.redeem(token))
    reset = await run_broker_command(broker, "user", "invite", "corp|alice", "--reset")
    assert "Passkeys removed: 1." in reset.stderr
    await run_broker_command(broker, "key", "rotate", "--now")
    await broker.broker.background_tasks.rotate_keys()
    keys = broker.broker.keys.get_receipt_jwks()
    async with broker.stopped():
        run_script(  # The first release's schema.
            tmp_path / "hopseal.db",
            "DROP TABLE receipt_gaps; DROP INDEX ix_approvals_redemption_position;"
            "DROP INDEX ix_approvals_asker_redemptions; ALTER TABLE approvals DROP COLUMN redemption_position",
        )
        assert backups.restore_backup(broker.config, tmp_path / "backup", actor=None).is_reconciled
    assert broker.broker.keys.get_receipt_jwks() == keys
    assert len(await list_receipts(oauth, "app", token=chain["travel"])) == 1
    with pytest.raises(PageRequestRejected, match="passkey"):
        await alice.sign_in()


async def test_restore_keeps_later_changes_to_devices_accounts_counters_and_pins(broker, alice, tmp_path):
    live_file = tmp_path / "hopseal.db"
    backup = tmp_path / "backup"
    async with broker.stopped():
        run_script(
            live_file,
            "INSERT INTO devices (id, principal, label, sealed, created_at) VALUES"
            " ('kept', 'corp|alice', 'Chrome', '', 1), ('removed', 'corp|alice', 'Chrome', '', 1);"
            "INSERT INTO grants (principal, connection, id, sealed, scope, connected_at, busy_until) VALUES"
            " ('corp|alice', 'calendar', 'kept', 'first', '', 1, 0), ('corp|alice', 'mail', 'removed', '', '', 1, 0)",
        )
        backups.create_backup(broker.config, backup)
        run_script(
            live_file,
            "DELETE FROM devices WHERE id = 'removed'; DELETE FROM grants WHERE id = 'removed';"
            "UPDATE grants SET sealed = 'rotated'; UPDATE passkeys SET sign_count = 900;"
            "INSERT INTO pins VALUES ('booking', '{}', 'digest', 1)",
        )
        assert backups.restore_backup(broker.config, backup, actor=None).is_reconciled
        with contextlib.closing(sqlite3.connect(live_file)) as connection:
            assert connection.execute("SELECT id FROM devices").fetchall() == [("kept",)]
            assert connection.execute("SELECT id, sealed FROM grants").fetchall() == [("kept", "rotated")]
            assert connection.execute("SELECT sign_count FROM passkeys").fetchall() == [(900,)]
            assert connection.execute("SELECT agent_id FROM pins").fetchall() == [("booking",)]


async def test_later_backup_keeps_credentials_that_an_earlier_restore_dropped(broker, alice, tmp_path):
    earlier_backup = tmp_path / "earlier"
    later_backup = tmp_path / "later"
    live_file = tmp_path / "hopseal.db"
    for file in (earlier_backup, later_backup):
        backups.create_backup(broker.config, file)
    run_script(earlier_backup, "DELETE FROM passkeys; UPDATE audit_entries SET at = at - 60")
    async with broker.stopped():
        original = backups.restore_backup(broker.config, earlier_backup, actor=None).replaced_file
        with pytest.raises(OperatorError, match=r"itself restored.* 1 of this backup's passkeys"):
            backups.restore_backup(broker.config, later_backup, actor=None)
        live_file.rename(tmp_path / "mistake.db")
        backups.restore_backup(broker.config, later_backup, actor=None)
        assert backups.finish_restore(broker.config, actor=None, replaced_url=f"sqlite:///{original}").is_reconciled
    await alice.sign_in()


@pytest.mark.parametrize("url", ["postgresql://hopseal:hunter2/old", "postgresql://hopseal:a@hunter2@127.0.0.1/old"])
async def test_malformed_replaced_url_is_rejected_without_its_password(broker, url):
    with pytest.raises(OperatorError, match="--replaced URL is malformed") as raised:
        backups.finish_restore(broker.config, actor=None, replaced_url=url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("has_marker", [True, False])
async def test_copied_backup_is_rejected_until_restored(oauth, broker, alice, tmp_path, has_marker):
    chain = await oauth.create_chain()
    backup = tmp_path / "backup"
    token = await oauth.get_approval_token(alice, chain=chain)
    await run_broker_command(broker, "backup", backup)
    if not has_marker:
        run_script(backup, "PRAGMA application_id = 0")
    assert_success(await oauth.redeem(token))
    async with broker.stopped():
        shutil.copy(backup, tmp_path / "hopseal.db")
        assert "corp|alice" in (await run_broker_command(broker, "user", "list")).stdout
        with pytest.raises(OperatorError, match=r"is a backup.*hopseal restore"):
            Broker(broker.config)
        assert "is a backup" in (await run_broker_command(broker, "chain", "revoke", "--all", status=1)).stderr
        with pytest.raises(OperatorError, match="names the restored database"):
            backups.finish_restore(broker.config, actor=None, replaced_url=broker.config.database)
        assert not backups.finish_restore(broker.config, actor=None).is_reconciled
    assert_oauth_error(
        await request_receipts(oauth, "app", token=chain["travel"]), "invalid_grant", "outcome is unknown"
    )


@pytest.mark.parametrize("name", ["U123", "local|u123", "u132", "A.Smith@example.com"])
def test_near_matches(name):
    aliases = {"corp|u123": ["a.smith@example.com"], "corp|bob": ["bob@example.com", None]}
    assert find_near_matches(name, aliases) == ["corp|u123"]


async def test_unknown_user_is_an_error_unless_new(broker, alice):
    for arguments in (("invite", "Alice", "--reset"), ("disable", "alice")):
        assert "Near matches: 'corp|alice'" in (await run_broker_command(broker, "user", *arguments, status=1)).stderr
    assert "Disabled corp|bob" in (await run_broker_command(broker, "user", "disable", "corp|bob", "--new")).stdout


async def test_removed_agent_and_provider_can_be_disabled(oauth, broker, tmp_path):
    await oauth.create_chain()
    broker.config_file.write_text(f'issuer = "{broker.issuer}"\ndatabase = "{broker.config.database}"\n')
    for command, name in (("agent", "travel"), ("user", "corp|alice")):
        assert "revoked: 1." in (await run_broker_command(broker, command, "disable", name)).stdout
        assert f"Enabled {name}" in (await run_broker_command(broker, command, "enable", name)).stdout


@pytest.mark.both_databases
@pytest.mark.parametrize("is_new_worker", [False, True])
async def test_clock_jump_is_ignored_until_confirmed(oauth, broker, advance_clock, time_machine, is_new_worker):
    store = broker.broker.store

    async def run_maintenance():
        await broker.broker.background_tasks.purge_expired_rows()
        await broker.broker.background_tasks.rotate_keys()
        consumed = await store.read(rows.fetch_rows, ReplayRecord, select(rows.get_table(ReplayRecord)))
        return bool(consumed), len(await store.read(signing_keys.list_signing_keys))

    await oauth.create_chain()
    assert await run_maintenance() == (True, 1)
    time_machine.move_to(time.time() + YEAR_SECONDS)
    if is_new_worker:
        store.clock = clock.TrustedClock()
    assert await run_maintenance() == (True, 1)
    advance_clock(clock.CONFIRMATION_SECONDS + 1)
    assert await run_maintenance() == (False, 2)


async def test_running_peer_prevents_confirmation(broker, advance_clock, time_machine):
    store = broker.broker.store
    await store.write(store.clock.read_time)
    time_machine.move_to(time.time() + YEAR_SECONDS)
    await store.write(store.clock.read_time)
    advance_clock(clock.CONFIRMATION_SECONDS + 1)
    peer_time = time.time() - YEAR_SECONDS
    await store.write(rows.upsert_row, ClockReading(worker_id="peer", wall_time=peer_time, trusted_time=peer_time))
    assert (await store.write(store.clock.read_time)).lag_seconds == pytest.approx(YEAR_SECONDS, abs=60)


@pytest.mark.both_databases
async def test_a_revocation_during_a_clock_jump_holds_after_the_correction(broker, oauth, alice):
    chain = await oauth.create_chain()
    token = await oauth.get_approval_token(alice, chain=chain)
    await broker.broker.background_tasks.purge_expired_rows()
    await broker.broker.store.write(bulk_revocation.revoke_all_chains, by="operator", now=time.time() + YEAR_SECONDS)
    assert_oauth_error(await oauth.redeem(token), "invalid_grant", "expired")
    assert_oauth_error(await oauth.request_approval(chain["payments"]), "invalid_request", "revoked")
