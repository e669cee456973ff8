"""A real primary and standby, with a role that is not a superuser."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from hopseal_broker.store.engine.database import Database, DatabaseUnavailable
from tests.support import postgres
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.pgbouncer import run_pgbouncer
from tests.support.processes import find_free_port


@pytest.fixture(scope="module")
def template_cluster():
    if postgres.find_binaries() is None:
        pytest.skip("PostgreSQL's server binaries are not installed")
    with postgres.run_cluster() as cluster:
        cluster.execute("CREATE ROLE unprivileged LOGIN")
        cluster.execute("CREATE DATABASE broker OWNER unprivileged")
        yield cluster


@pytest.fixture
def primary(template_cluster):
    with postgres.create_standby(template_cluster) as cluster:
        cluster.convert_to_primary()
        cluster.start()
        yield cluster


@pytest.fixture
def database(request, primary):
    with run_pgbouncer(primary) if hasattr(request, "param") else contextlib.nullcontext(primary.port) as port:
        yield url(port)


def url(*ports):
    return f"postgresql://unprivileged@{','.join(f'127.0.0.1:{port}' for port in ports)}/broker"


def list_failovers(database):
    """Retries on connections that a stopped server left in the pool."""
    for _ in range(10):
        with contextlib.suppress(DatabaseUnavailable), database.open_connection() as connection:
            entries = connection.exec_driver_sql("SELECT facts FROM audit_entries ORDER BY id").scalars()
            return [entry for entry in entries if entry.get("action") == "failover"]
    raise AssertionError("The database stayed unavailable")


async def retry_while_unavailable(send):
    async with asyncio.timeout(60):
        while True:
            if (response := await send()).status_code != 503:
                return response
            await asyncio.sleep(0.05)


async def assert_lost_redemption_is_not_repeated(oauth, alice, primary):
    token = await oauth.get_approval_token(alice)
    with postgres.create_standby(primary) as standby:
        assert_success(await oauth.redeem(token))
        primary.stop()
        primary.replace_with(standby)
    response = await retry_while_unavailable(lambda: oauth.redeem(token, key="key-2"))
    assert_oauth_error(response, "invalid_grant", "cancelled")


async def test_running_broker_ends_chains_after_promotion(oauth, alice, primary, broker, caplog):
    await assert_lost_redemption_is_not_repeated(oauth, alice, primary)
    assert [entry["chains_revoked"] for entry in list_failovers(broker.broker.store.database)] == [1]
    assert "user invite --reset" in caplog.text


@pytest.mark.parametrize("database", ["pgbouncer"], indirect=True)
async def test_broker_works_and_detects_promotion_behind_pgbouncer(oauth, alice, primary):
    assert len(await asyncio.gather(*(oauth.create_approval() for _ in range(4)))) == 4
    for _ in range(3):
        await asyncio.gather(*(oauth.create_chain() for _ in range(4)))
    await assert_lost_redemption_is_not_repeated(oauth, alice, primary)


async def test_crash_restart_keeps_chains(oauth, alice, primary):
    token = await oauth.get_approval_token(alice)
    primary.stop()
    primary.start()
    assert "receipt" in assert_success(await retry_while_unavailable(lambda: oauth.redeem(token)))


def test_replicas_handle_promotion_once_and_reject_former_primary(primary, tmp_path):
    standby_port = find_free_port()
    replicas = [Database.open(url(standby_port, primary.port), tmp_path) for _ in range(4)]
    with postgres.create_standby(primary) as standby:
        standby.port = standby_port
        primary.stop()
        standby.start()
        standby.promote()
        with ThreadPoolExecutor(4) as threads:
            assert [len(entries) for entries in threads.map(list_failovers, replicas)] == [1] * 4
    primary.start()
    for replica in replicas:
        replica.engine.dispose()
        with pytest.raises(DatabaseUnavailable, match="not on timeline 2"), replica.begin_transaction():
            pass
    (entry,) = list_failovers(Database.open(url(primary.port), tmp_path))
    assert (entry["previous_timeline"], entry["timeline"]) == (2, 1)


@pytest.mark.parametrize("recovery", ["synchronous", "asynchronous", "archive"])
def test_synchronous_standby_setting_keeps_chains_only_after_synchronous_streaming(primary, tmp_path, caplog, recovery):
    Database.open(url(primary.port), tmp_path)
    with postgres.create_standby(primary) as standby, contextlib.ExitStack() as stack:
        standby.start()
        if recovery != "asynchronous":
            primary.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
            primary.execute("SELECT pg_reload_conf()")
            while primary.execute("SELECT sync_state FROM pg_stat_replication") != [("sync",)]:
                pass
            Database.open(url(primary.port), tmp_path)
        if recovery == "archive":
            standby = stack.enter_context(postgres.create_standby(primary))
            standby.convert_to_archive_recovery()
            standby.start()
            while standby.execute("SELECT pg_is_in_recovery()") != [(False,)]:
                pass
        else:
            standby.promote()
        assert len(list_failovers(Database.open(url(standby.port), tmp_path, synchronous_standby=True))) == 1
    assert ("Chains continue" if recovery == "synchronous" else "Revoking") in caplog.text


async def test_unrecorded_timeline_above_one_ends_chains(oauth, broker, primary, tmp_path):
    await oauth.create_chain()
    with broker.broker.store.database.begin_transaction() as connection:
        connection.exec_driver_sql("DELETE FROM server_timeline")
    assert list_failovers(Database.open(url(primary.port), tmp_path)) == []
    with postgres.create_standby(primary) as standby:
        standby.start()
        standby.promote()
        standby_database = Database.open(url(standby.port), tmp_path, read_only=True)
        with standby_database.engine.connect() as connection:
            connection.execution_options(postgresql_readonly=False).exec_driver_sql("DELETE FROM server_timeline")
            connection.commit()
        (entry,) = list_failovers(Database.open(url(standby.port), tmp_path))
    assert (entry.get("previous_timeline"), entry["chains_revoked"]) == (None, 1)
