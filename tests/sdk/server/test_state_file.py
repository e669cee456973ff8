"""The location, locking and failure handling of an agent's state."""

import asyncio
import contextlib
import sqlite3
import stat

import httpx
import pytest
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.responses import PlainTextResponse

import hopseal
from hopseal.server.file_state_store import FileStateStore
from hopseal.server.state_file import StateFile
from hopseal.server.state_store import NEVER_EXPIRES, OPEN_TASK_KIND, Owner, Usage
from hopseal.wire.dpop import make_proof
from tests.support.a2a_harness import ReplaceableApp, ScriptedExecutor, build_card, complete_task, full_mesh_config

KEY = hopseal.PrivateKey.generate()


def create_agent(**options):
    defaults = {"issuer": "https://broker.test", "agent_id": "travel", "key": KEY, "url": "https://travel.test"}
    return hopseal.Agent(**defaults | options)


def create_app(**options):
    return hopseal.a2a.serve(create_agent(**options), build_card(), ScriptedExecutor(complete_task))


async def respond_hello(scope, receive, send):
    await PlainTextResponse("Hello")(scope, receive, send)


def test_each_issuer_and_agent_has_one_private_file_in_the_users_state_directory(tmp_path):
    for options in ({}, {}, {"agent_id": "../booking"}, {"issuer": "https://other.test"}):
        create_app(**options)
    directory = tmp_path / "user-state" / "hopseal"
    assert [stat.S_IMODE(file.stat().st_mode) for file in directory.iterdir()] == [0o600] * 3
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700


def test_the_argument_overrides_the_variable_which_overrides_the_default(tmp_path, monkeypatch):
    monkeypatch.setenv("HOPSEAL_STATE_DIR", str(tmp_path / "variable #1?"))
    assert StateFile(create_agent()).path.parent == tmp_path / "variable #1?"
    assert StateFile(create_agent(state_directory=str(tmp_path / "argument"))).path.parent == tmp_path / "argument"
    assert not (tmp_path / "user-state").exists()


def test_an_unwritable_directory_fails_at_startup_and_names_the_variable(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(hopseal.HopsealError, match=r"Not a directory.*HOPSEAL_STATE_DIR"):
        create_app(state_directory=tmp_path / "file" / "state")
    with pytest.raises(hopseal.HopsealError, match="HOPSEAL_STATE_DIR"):
        hopseal.Middleware(respond_hello, create_agent(state_directory=tmp_path / "file" / "state"))


@pytest.mark.parametrize(
    ("statement", "expected_message"),
    [("PRAGMA user_version = 99", "from a later Hopseal"), ("PRAGMA application_id = 1", "another program")],
)
def test_a_file_that_this_version_cannot_read_is_rejected_and_left_unchanged(statement, expected_message):
    path = StateFile(create_agent()).path
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute(statement)
    content = path.read_bytes()
    with pytest.raises(hopseal.HopsealError, match=expected_message):
        create_app()
    assert path.read_bytes() == content


async def test_a_write_waits_for_another_workers_lock_without_blocking_the_event_loop():
    file = StateFile(create_agent())
    with contextlib.closing(sqlite3.connect(file.path, autocommit=True)) as other_worker:
        other_worker.execute("BEGIN IMMEDIATE")
        claim = asyncio.create_task(FileStateStore(file).claim("proof", "key", "", NEVER_EXPIRES))
        await asyncio.sleep(0.1)
        assert not claim.done()
        other_worker.execute("COMMIT")
        assert await claim


async def test_a_worker_is_alive_until_it_releases_its_lock_regardless_of_the_clock(advance_clock):
    first_store, second_store = (FileStateStore(StateFile(create_agent())) for _ in range(2))
    await first_store.register_worker("first")
    advance_clock(3600)
    assert await second_store.list_workers() == {"first"}
    await first_store.unregister_worker("first")
    assert await second_store.list_workers() == set()


async def test_every_write_updates_usage():
    store = FileStateStore(StateFile(create_agent()))
    alice = Owner("alice", "app")
    bob = Owner("bob", "app")
    await store.put(OPEN_TASK_KIND, "1", "x" * 1000, NEVER_EXPIRES, alice)
    await store.put(OPEN_TASK_KIND, "1", "x" * 44, NEVER_EXPIRES, alice)
    await store.put("message", "2", "x" * 144, NEVER_EXPIRES, bob)
    assert await store.get_usage(alice) == (Usage(1, 300), Usage(1, 700))
    await store.delete(OPEN_TASK_KIND, "1")
    assert await store.get_usage(alice) == (Usage(0, 0), Usage(0, 400))


@full_mesh_config
async def test_services_on_two_hosts_share_proofs_through_a_database_and_fail_closed_without_it(
    a2a_harness, broker, tmp_path
):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/shared.db")
    agent = broker.agent("payments")
    url = a2a_harness.url("payments")
    replaceable_app = ReplaceableApp(
        hopseal.Middleware(respond_hello, agent, memory=hopseal.DatabaseStateStore(engine))
    )
    await broker.host("payments", replaceable_app)
    token = await (await a2a_harness.start_chain("payments")).auth(url).token()
    headers = {"Authorization": f"DPoP {token}", "DPoP": make_proof(broker.keys["app"], "GET", url, token=token)}
    async with httpx.AsyncClient(headers=headers) as http:
        assert (await http.get(url)).text == "Hello"
        replaceable_app.app = hopseal.Middleware(respond_hello, agent, memory=hopseal.DatabaseStateStore(engine))
        assert "used before" in (await http.get(url)).text
        unavailable_engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/missing/shared.db")
        replaceable_app.app = hopseal.Middleware(
            respond_hello, agent, memory=hopseal.DatabaseStateStore(unavailable_engine)
        )
        response = await http.get(url)
    await engine.dispose()
    assert response.status_code == 503
    assert response.json()["error_description"] == "This agent cannot write its state."
    assert not broker.state_directory.exists()
