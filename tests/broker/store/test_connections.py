"""URLs, read-only nodes, frozen servers and durability settings."""

import os
import signal

import pytest

from hopseal_broker.errors import OperatorError
from hopseal_broker.store.engine.database import Database, DatabaseUnavailable
from tests.support.pgbouncer import run_pgbouncer


def test_url_parameters_override_defaults(postgres, tmp_path):
    with Database.open(f"{postgres.create_database()}?connect_timeout=17", tmp_path).open_connection() as connection:
        assert connection.connection.driver_connection.info.get_parameters()["connect_timeout"] == "17"


@pytest.mark.parametrize("password", ["s3cret@s3cret", "s3cret/s3cret", "s3cret%zz"])
def test_malformed_url_does_not_reveal_password(password, tmp_path):
    with pytest.raises(OperatorError, match="malformed") as error:
        Database.open(f"postgresql://localhost:{password}@127.0.0.1/hopseal", tmp_path)
    assert "s3cret" not in str(error.value)


def test_read_only_connection_is_replaced(postgres, tmp_path):
    database = Database.open(postgres.create_database(), tmp_path)
    with database.begin_transaction() as connection:
        connection.exec_driver_sql("SET default_transaction_read_only = on")
    with pytest.raises(DatabaseUnavailable, match="read-only"), database.begin_transaction() as connection:
        connection.exec_driver_sql("DELETE FROM events")
    with database.begin_transaction() as connection:
        assert connection.exec_driver_sql("DELETE FROM events").rowcount == 0


def test_frozen_server_times_out_and_is_logged(postgres, tmp_path, caplog):
    database = Database.open(postgres.create_database(), tmp_path, timeout_seconds=2)
    with database.open_connection() as connection:
        backend_pid = connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()
    os.kill(backend_pid, signal.SIGSTOP)
    try:
        with pytest.raises(DatabaseUnavailable, match="did not respond within 2 s"), database.begin_transaction():
            pass
    finally:
        os.kill(backend_pid, signal.SIGCONT)
    assert "did not respond" in caplog.text


def test_statement_pooling_is_rejected(postgres, tmp_path):
    url = postgres.create_database()
    with run_pgbouncer(postgres, pool_mode="statement") as port, pytest.raises(OperatorError, match="statement pool"):
        Database.open(url.replace(str(postgres.port), str(port)), tmp_path)


def test_sqlite_uses_fullfsync(database, tmp_path):
    with Database.open(database, tmp_path).begin_transaction() as connection:
        assert connection.exec_driver_sql("PRAGMA fullfsync").scalar() == 1
