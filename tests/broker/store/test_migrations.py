"""Migrations, and the modules that a broker with a current schema imports."""

import subprocess
import sys
from pathlib import Path

import pytest
from alembic.script import ScriptDirectory

from hopseal_broker.errors import OperatorError
from hopseal_broker.store import migrations
from hopseal_broker.store.engine.database import Database

STARTUP_SCRIPT = """
import sys
from pathlib import Path

import hopseal_broker.cli
from hopseal_broker import config
from hopseal_broker.server import process

process.App(process.Broker(config.load(Path(sys.argv[1]))))
assert not (loaded := {"a2a", "aiohttp", "alembic", "psycopg"} & set(sys.modules)), loaded
"""


def test_head_is_the_latest_revision():
    assert ScriptDirectory(str(Path(migrations.__file__).parent)).get_heads() == [migrations.HEAD]


@pytest.mark.both_databases
async def test_a_database_from_a_later_release_is_rejected(broker):
    with broker.broker.store.database.begin_transaction() as connection:
        assert migrations.is_current(connection)
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(OperatorError, match="made by a later Hopseal"):
        Database.open(broker.config.database, broker.config.directory)


def test_startup_with_a_current_schema_imports_no_unused_dependency(broker):
    subprocess.run([sys.executable, "-c", STARTUP_SCRIPT, broker.config_file], check=True, timeout=90)
