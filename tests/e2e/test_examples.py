"""Runs the single-file examples with the test kit."""

import asyncio
import subprocess
import sys

import httpx
import pytest
from a2a.types import Task, TaskState

from examples import existing_server, plain_service
from examples.tested_agent.shop import Shop
from tests.support.a2a_harness import ScriptedExecutor

pytest_plugins = ["hopseal_broker.testing.fixtures"]


async def request_input(context, task):
    status = {"state": TaskState.TASK_STATE_INPUT_REQUIRED}
    await task.event_queue.enqueue_event(Task(id=context.task_id, context_id=context.context_id, status=status))


@pytest.fixture
def room_scopes(request):
    """The marker is not known until this module, which names the plugin, has been imported."""
    request.applymarker(pytest.mark.hopseal(scopes=["rooms:read", "rooms:book"]))


async def test_the_plain_service(room_scopes, hopseal_kit):
    await hopseal_kit.host(plain_service.create_app)
    alice, bob = await hopseal_kit.user("alice"), await hopseal_kit.user("bob")
    async with httpx.AsyncClient(base_url=hopseal_kit.url()) as anonymous_client:
        assert [(await anonymous_client.get(path)).status_code for path in ("/health", "/bookings")] == [200, 401]
    async with await alice.client() as http:
        booked, _ = await asyncio.gather(http.put("/bookings/1"), alice.approve())
        assert (booked.status_code, (await http.put("/bookings/1")).status_code) == (200, 409)
        assert (await http.get("/bookings")).json() == ["1"]
    async with await bob.client(scopes=["rooms:read"]) as http:
        assert ((await http.get("/bookings")).json(), (await http.put("/bookings/2")).status_code) == ([], 403)


async def test_the_unmodified_server_fails_the_isolation_check(hopseal_kit):
    await hopseal_kit.host(lambda agent: existing_server.before(agent, ScriptedExecutor(request_input)))
    with pytest.raises(AssertionError, match=r"JSONRPC 1\.0: GetTask: another user's task was not rejected"):
        await hopseal_kit.assert_isolated()


async def test_the_middleware_gives_tasks_an_owner_but_not_contexts(hopseal_kit):
    await hopseal_kit.host(lambda agent: existing_server.with_middleware(agent, ScriptedExecutor(request_input)))
    with pytest.raises(AssertionError) as failure:
        await hopseal_kit.assert_isolated()
    violations = {line.split(": ")[1] for line in str(failure.value).splitlines()[1:]}
    assert {violation.split(" with ")[-1] for violation in violations} == {"contextId", "referenceTaskIds"}


@pytest.mark.parametrize("step", [existing_server.with_wrapper, existing_server.with_plugin])
async def test_an_existing_server_pauses_once_it_has_the_wrapper(hopseal_kit, step):
    await hopseal_kit.host(lambda agent: step(agent, Shop()))
    alice = await hopseal_kit.user("alice")
    task = await alice.send("One book")
    await alice.approve(task)
    assert (await task.result()).text == "Paid 18.00 EUR."
    with pytest.raises(AssertionError, match="without asking"):
        await alice.approve(task)


async def test_the_plugin_isolates_users(hopseal_kit):
    await hopseal_kit.host(lambda agent: existing_server.with_plugin(agent, ScriptedExecutor(request_input)))
    assert len(await hopseal_kit.assert_isolated()) == 4


async def test_the_check_does_not_pass_without_a_task(hopseal_kit):
    async def reply(context, task):
        await task.event_queue.enqueue_event(task.new_agent_message([{"text": "Hello"}]))

    await hopseal_kit.host(lambda agent: existing_server.with_plugin(agent, ScriptedExecutor(reply)))
    with pytest.raises(AssertionError, match="made no task"):
        await hopseal_kit.assert_isolated()


def test_only_the_plugin_imports_pytest():
    code = "import sys, hopseal_broker.demo, hopseal_broker.testing.kit; assert 'pytest' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
