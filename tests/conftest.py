import gc
import os
import shutil
import time

import pytest

from hopseal_broker.store.engine.database import Database
from hopseal_broker.store.maintenance import clock
from hopseal_broker.testing import LocalBroker
from tests.support.oauth_client import OAuthClient
from tests.support.sample_config import AGENTS, SCOPES

pytest_plugins = [
    "tests.support.axe",
    "tests.support.browser",
    "tests.support.postgres",
    "tests.support.fake_oidc_provider",
]


def pytest_configure(config):
    config.addinivalue_line("markers", "broker(**settings): keys of the broker's config; `agents` is merged by ID")
    config.addinivalue_line("markers", "both_databases: runs on SQLite and on PostgreSQL")


def pytest_collection_finish():
    gc.freeze()  # Excludes the imported modules' objects from every full collection.


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_databases"):
        metafunc.parametrize("database", ["sqlite", "postgresql"], indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"Skipped tests are failures in CI. {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("HOPSEAL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "user-state"))  # The default state directory's parent.


@pytest.fixture
def database(request, tmp_path):
    """The URL of an empty database."""
    if getattr(request, "param", "sqlite") == "postgresql":
        return request.getfixturevalue("postgres").create_database()
    return f"sqlite:///{tmp_path / 'hopseal.db'}"


@pytest.fixture
def settings(request, database, provider):
    settings = {"database": database, "scopes": SCOPES, "providers": {"corp": {"issuer": provider.issuer}}}
    agents = dict(AGENTS)
    for marker in reversed(list(request.node.iter_markers("broker"))):
        settings |= marker.kwargs
        agents |= {name: agents.get(name, {}) | table for name, table in marker.kwargs.get("agents", {}).items()}
    return settings | {"agents": agents}


@pytest.fixture(scope="session")
def migrated_sqlite_file(tmp_path_factory):
    """A template database. Copying it is faster than running every migration for each test."""
    directory = tmp_path_factory.mktemp("template")
    Database.open("sqlite:///hopseal.db", directory).engine.dispose()
    return directory / "hopseal.db"


@pytest.fixture
async def broker(tmp_path, settings, migrated_sqlite_file):
    sqlite_file = tmp_path / "hopseal.db"
    if settings["database"] == f"sqlite:///{sqlite_file}" and not sqlite_file.exists():
        shutil.copy(migrated_sqlite_file, sqlite_file)
    async with LocalBroker(tmp_path, **settings) as broker:
        yield broker


@pytest.fixture
async def oauth(broker, provider):
    async with OAuthClient(broker, provider) as oauth:
        yield oauth


@pytest.fixture
async def alice(broker):
    """The user whom `oauth.start()` starts chains for, enrolled and signed in."""
    return await broker.person("corp|alice")


@pytest.fixture
def purge_expired_rows(broker):
    """A function that runs the broker's periodic purge of expired rows."""
    return lambda: broker.broker.background_tasks.purge_expired_rows()


@pytest.fixture
def advance_clock(time_machine, monkeypatch):
    """Simulates elapsed time: advances the wall clock, and the monotonic clock that the broker checks it against."""
    elapsed_seconds = 0
    monkeypatch.setattr(clock, "monotonic", lambda: time.monotonic() + elapsed_seconds)

    def advance_clock(seconds):
        nonlocal elapsed_seconds
        elapsed_seconds += max(seconds, 0)
        time_machine.move_to(time.time() + seconds)

    return advance_clock
