"""Reading commands leave a database unchanged, and no command modifies another program's."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import psycopg
import pytest
from typer.testing import CliRunner

from hopseal_broker import cli
from hopseal_broker.errors import OperatorError
from hopseal_broker.store.engine.database import Database

FIXTURES = Path(__file__).parents[2] / "fixtures" / "format_1"
READING_COMMANDS = ["audit", "chain list", "user list", "agent list", "key list"]


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "common", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOPSEAL_DATABASE", "sqlite:///hopseal.db")
    return lambda command: CliRunner().invoke(cli.app, command.split(), catch_exceptions=False)


def test_reading_commands_leave_released_database_unchanged(run_command, tmp_path):
    path = Path(shutil.copy(FIXTURES / "sqlite" / "hopseal.db", tmp_path))
    path.chmod(0o400)
    original = path.read_bytes()
    chain_id = run_command("chain list").stdout.splitlines()[1].split()[0]
    shutil.copy(FIXTURES / "sqlite" / "receipt.jwt", tmp_path)
    for command in [*READING_COMMANDS, f"chain show {chain_id}", "receipt verify receipt.jwt"]:
        assert run_command(command).exit_code == 0, command
    assert "redeemed" in run_command("audit").stdout
    assert path.read_bytes() == original


@pytest.mark.parametrize("command", [*READING_COMMANDS, "user invite alice", "chain revoke --all"])
def test_foreign_sqlite_file_is_rejected_unchanged(run_command, tmp_path, command):
    path = tmp_path / "hopseal.db"
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE invoices (id)")
    original = path.read_bytes()
    with pytest.raises(OperatorError, match="another program's tables"):
        run_command(command)
    assert path.read_bytes() == original


def test_foreign_postgresql_database_is_rejected(postgres, tmp_path):
    url = postgres.create_database()
    with psycopg.connect(url) as connection:
        connection.execute("CREATE TABLE invoices (id integer)")
    with pytest.raises(OperatorError, match="another program's tables"):
        Database.open(url, tmp_path)


def test_backup_does_not_migrate_a_released_database(run_command, tmp_path):
    path = Path(shutil.copy(FIXTURES / "sqlite" / "hopseal.db", tmp_path))
    original = path.read_bytes()
    assert run_command("backup copy.db").exit_code == 0
    assert path.read_bytes() == original
