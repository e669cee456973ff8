"""`hopseal backup` and `hopseal restore`, and the PostgreSQL procedure as docs/backup.md prints it."""

import asyncio
import contextlib
import json
import os
import re
import sqlite3
import subprocess
from pathlib import Path

import pytest

from hopseal_broker.admin import backups
from hopseal_broker.errors import OperatorError
from hopseal_broker.store.maintenance import sqlite_files
from hopseal_broker.testing import Person
from hopseal_broker.testing.person import PageRequestRejected
from tests.support.oauth_client import assert_success
from tests.support.processes import HOPSEAL_EXECUTABLE, run_broker_command


def query_column(file, statement):
    with contextlib.closing(sqlite3.connect(file)) as connection:
        return [value for (value,) in connection.execute(statement)]


async def assert_no_authority_reinstated(oauth, alice, *, token, chain, invite):
    assert (await oauth.redeem(token, key="again")).json()["error"] == "already_redeemed"
    assert "revoked" in (await oauth.exchange("travel", chain["travel"], "booking")).text
    with pytest.raises(PageRequestRejected):
        await alice.inbox()
    async with Person(oauth.broker.issuer) as bob:
        with pytest.raises(PageRequestRejected, match="already used"):
            await bob.enrol(invite)
    await alice.sign_in()
    assert await alice.inbox() == []


async def test_restore_reinstates_no_authority_and_retains_the_replaced_database(oauth, alice, broker, tmp_path):
    chain = await oauth.create_chain()
    invite = await broker.invite("bob")
    file = tmp_path / "back up?#%41.db"
    token = await oauth.get_approval_token(alice, chain=chain)
    assert "hopseal.secret is not in it" in (await run_broker_command(broker, "backup", file)).stdout
    backup_bytes = file.read_bytes()
    assert file.stat().st_mode & 0o777 == 0o600
    assert "never overwrites" in (await run_broker_command(broker, "backup", file, status=1)).stderr
    assert_success(await oauth.redeem(token))
    later_chain = await oauth.create_chain()
    await run_broker_command(broker, "agent", "disable", "mallory")
    assert "Stop it first" in (await run_broker_command(broker, "restore", file, status=1)).stderr

    async with broker.stopped():
        output = (await run_broker_command(broker, "restore", file)).stdout
    assert "Chains revoked: 1." in output
    assert "stays withdrawn" in output
    await assert_no_authority_reinstated(oauth, alice, token=token, chain=chain, invite=invite)
    assert "revoked" in (await oauth.exchange("travel", later_chain["travel"], "booking")).text
    assert "mallory is disabled" in (await oauth.exchange("mallory", chain["travel"], "payments")).text
    assert file.read_bytes() == backup_bytes
    (replaced_file,) = tmp_path.glob("hopseal.db.replaced-*")
    assert query_column(replaced_file, "SELECT state FROM approvals") == ["redeemed"]
    actions_query = "SELECT facts FROM audit_entries WHERE event = 'operator' ORDER BY id"
    assert json.loads(query_column(replaced_file, actions_query)[0])["action"] == "backup"
    async with broker.stopped():  # Closing a file drops every lock that this process has on it.
        events = query_column(tmp_path / "hopseal.db", "SELECT event FROM approval_events ORDER BY event")
        assert events == ["approved", "asked", "redeemed"]
        assert json.loads(query_column(tmp_path / "hopseal.db", actions_query)[-1])["action"] == "restore"


async def test_invalid_backup_changes_nothing_and_valid_backup_replaces_a_corrupt_database(
    oauth, broker, tmp_path, monkeypatch
):
    await oauth.create_chain()
    valid_backup, invalid_backup, live_file, secret = (
        tmp_path / name for name in ("backup", "invalid", "hopseal.db", "hopseal.secret")
    )
    await run_broker_command(broker, "backup", valid_backup)
    async with broker.stopped():
        backup_bytes = valid_backup.read_bytes()
        for content in (
            backup_bytes[: len(backup_bytes) // 2],
            backup_bytes[:8192] + b"\xff" * 8192 + backup_bytes[16384:],
            b"text" * 99,
        ):
            invalid_backup.write_bytes(content)
            with pytest.raises(OperatorError, match="is damaged"):
                backups.restore_backup(broker.config, invalid_backup, actor=None)
        invalid_backup.unlink()
        query_column(invalid_backup, "CREATE TABLE other (id)")
        assert (
            "not a Hopseal database" in (await run_broker_command(broker, "restore", invalid_backup, status=1)).stderr
        )
        original_secret = secret.read_text()
        secret.write_text("x" * 43)
        assert "another secret" in (await run_broker_command(broker, "restore", valid_backup, status=1)).stderr
        secret.write_text(original_secret)
        assert query_column(live_file, "SELECT target FROM revocations") == []
        assert [*tmp_path.glob(".hopseal-*"), *tmp_path.glob("*replaced*")] == []

        def raise_interrupt(copy, *_, **__):
            assert len(query_column(copy, "SELECT target FROM revocations")) == 1
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(sqlite_files, "replace_database_file", raise_interrupt)
            backups.restore_backup(broker.config, valid_backup, actor=None)

        live_file.write_bytes(b"junk" * 999)
        assert "enabled again" in (await run_broker_command(broker, "restore", valid_backup)).stdout
        assert [replaced_file.read_bytes()[:4] for replaced_file in tmp_path.glob("*replaced*")] == [b"junk"]
        assert len(query_column(live_file, "SELECT target FROM revocations")) == 1

        live_file.unlink()
        # This creates an empty database, which has no record of disabled principals.
        await run_broker_command(broker, "user", "invite", "eve")
        assert "enabled again" in (await run_broker_command(broker, "restore", valid_backup)).stdout


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
async def test_the_documented_postgresql_procedure(oauth, alice, broker, database, postgres, tmp_path):
    page = (Path(__file__).parents[3] / "docs/backup.md").read_text().partition("## PostgreSQL")[2]
    dump, restore = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    server = database.rpartition("/")[0]
    restored_url = f"{database}_restored"
    path = os.pathsep.join([str(HOPSEAL_EXECUTABLE.parent), str(postgres._binaries), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "SERVER": server, "OLD": database.rpartition("/")[2]}
    env["NEW"] = f"{env['OLD']}_restored"

    async def run_script(script):
        await asyncio.to_thread(subprocess.run, ["sh", "-ec", script], cwd=tmp_path, env=env, check=True)

    assert "pg_dump" in (await run_broker_command(broker, "backup", tmp_path / "file", status=1)).stderr
    chain = await oauth.create_chain()
    invite = await broker.invite("bob")
    token = await oauth.get_approval_token(alice, chain=chain)
    await run_script(dump)
    assert_success(await oauth.redeem(token))
    async with broker.stopped():
        await run_script(restore)
        broker.config_file.write_text(broker.config_file.read_text().replace(database, restored_url))
    await assert_no_authority_reinstated(oauth, alice, token=token, chain=chain, invite=invite)
