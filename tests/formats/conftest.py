import contextlib
import fcntl
import os
import shutil

import httpx
import psycopg
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key

import hopseal
from hopseal_broker.testing import Person, SoftwarePasskey
from tests.broker.notifications.conftest import receiver  # noqa: F401
from tests.formats.support import FORMAT_1, Deployment, read_json
from tests.support.oauth_client import OAuthClient

# Not under TMPDIR, which may differ between checkouts that share the machine's ports.
PORT_LOCK_FILE = "/tmp/hopseal-format-ports.lock"
# Longer than a worker's heartbeat timeout, and shorter than the lifetime of an authorization code or client assertion.
DOWNTIME_SECONDS = 15


@pytest.fixture
def fixture_directory(database):
    return FORMAT_1 / database.partition(":")[0]


@pytest.fixture
def state(fixture_directory):
    return read_json(fixture_directory / "state.json")


@pytest.fixture
def restored_database(database, fixture_directory, tmp_path):
    """The URL of a copy of the frozen database."""
    if database.startswith("sqlite"):
        shutil.copyfile(fixture_directory / "hopseal.db", tmp_path / "hopseal.db")
    else:
        with psycopg.connect(database) as connection:
            connection.execute((fixture_directory / "hopseal.sql").read_bytes())
    return database


@pytest.fixture
def port_lock():
    descriptor = os.open(PORT_LOCK_FILE, os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@pytest.fixture
async def deployment(
    restored_database,
    port_lock,
    receiver,  # noqa: F811 - Push requests go to loopback.
    fixture_directory,
    state,
    tmp_path,
    monkeypatch,
    time_machine,
):
    """The current broker, started on the frozen data shortly after the release stopped."""
    shutil.copytree(FORMAT_1 / "common", tmp_path, dirs_exist_ok=True)
    shutil.copyfile(fixture_directory / "payments-tasks.db", tmp_path / "payments-tasks.db")
    monkeypatch.setenv("HOPSEAL_DATABASE", restored_database)
    time_machine.move_to(state["stopped_at"] + DOWNTIME_SECONDS, tick=True)
    deployment = Deployment(tmp_path)
    async with deployment.serve_broker():
        yield deployment


@pytest.fixture
async def oauth(deployment):
    async with OAuthClient(deployment, provider=None) as oauth:
        oauth.proof_keys = oauth.keys  # The frozen tokens are bound to the agents' registered keys.
        yield oauth


@pytest.fixture
async def alice(deployment, state):
    """The frozen user, in a new session, with her frozen passkey."""
    stored = state["passkey"]
    passkey = SoftwarePasskey(
        credential_id=bytes.fromhex(stored["credential_id"]),
        key=load_pem_private_key(stored["private_key"].encode(), password=None),
        user_handle=stored["user_handle"],
    )
    async with Person(deployment.issuer, passkey) as alice:
        await alice.sign_in()
        yield alice


@pytest.fixture
async def app_agent(deployment):
    async with contextlib.aclosing(deployment.create_agent("app")) as agent:
        yield agent


@pytest.fixture
async def executor(deployment):
    """The executor of `payments`, which is served on the frozen task store."""
    async with deployment.serve_agent("payments") as executor:
        yield executor


@pytest.fixture
async def create_a2a_client(deployment, app_agent, executor):
    """Takes a chain, and returns a client that calls `payments` in it."""
    url = deployment.url("payments")
    async with contextlib.AsyncExitStack() as stack:

        def create_client(chain):
            headers = {"A2A-Version": "1.0"}
            client = httpx.AsyncClient(base_url=url, auth=chain.auth(url), headers=headers, timeout=30, trust_env=False)
            stack.push_async_callback(client.aclose)
            return client

        yield create_client


@pytest.fixture
def saved_chain(app_agent, state):
    return hopseal.Chain.resume(app_agent, state["saved_chain"])
