"""Quotas, retention, listing and the eviction of tasks that wait for input."""

import asyncio
import contextlib
import gc
import re
import weakref

import pytest
from a2a.server.agent_execution import SimpleRequestContextBuilder
from a2a.server.tasks import DatabaseTaskStore, InMemoryTaskStore
from a2a.types import CancelTaskRequest, GetTaskRequest, ListTasksRequest, Part, SubscribeToTaskRequest, TaskState
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError, UnsupportedOperationError
from sqlalchemy.ext.asyncio import create_async_engine

import hopseal
from hopseal.a2a import Quotas
from hopseal.a2a.server import executor, request_limits
from hopseal.a2a.server.cluster import task_store
from hopseal.server.file_state_store import FileStateStore
from hopseal.server.state_file import StateFile
from hopseal.server.state_store import NEVER_EXPIRES, Owner
from hopseal_broker.testing.loopback import bind_socket, serve_app
from tests.sdk.a2a.support import (
    FixedIdGenerator,
)
from tests.support.a2a_harness import (
    ScriptedExecutor,
    build_agent_message,
    build_card,
    build_send_request,
    complete_task,
    full_mesh_config,
    request_input,
    send_and_get_last_event,
    send_and_get_task,
    wait_for_notices,
    wait_for_task_state,
)
from tests.support.polling import wait_until

pytestmark = full_mesh_config

COMPLETED, CANCELED, FAILED = (TaskState.Value(f"TASK_STATE_{name}") for name in ("COMPLETED", "CANCELED", "FAILED"))


async def request_input_then_complete(context, updater):
    if context.current_task:
        await complete_task(context, updater)
    else:
        await request_input(context, updater)


async def wait_until_deleted(client, task_id):
    async def is_deleted():
        try:
            await client.get_task(GetTaskRequest(id=task_id))
        except TaskNotFoundError:
            return True
        return False

    await wait_until(is_deleted)


@pytest.fixture(params=["state file", "in memory", "database"])
async def any_task_store(request, tmp_path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/tasks.db")
    yield {"state file": None, "in memory": InMemoryTaskStore(), "database": DatabaseTaskStore(engine)}[request.param]
    await engine.dispose()


async def test_open_tasks_are_limited_for_each_owner_and_each_calling_agent(a2a_harness, any_task_store):
    quotas = Quotas(open_tasks_per_owner=3, open_tasks_per_agent=4)
    await a2a_harness.serve_agent("travel", request_input_then_complete, quotas=quotas, task_store=any_task_store)
    async with (
        a2a_harness.open_stock_client("travel") as alice,
        a2a_harness.open_stock_client("travel", user="bob") as bob,
    ):
        tasks = [await send_and_get_task(alice) for _ in range(3)]
        with pytest.raises(UnsupportedOperationError, match="open_tasks_per_owner of 3"):
            await send_and_get_task(alice)
        await send_and_get_task(bob)
        rejected_request = build_send_request()
        with pytest.raises(UnsupportedOperationError, match="open_tasks_per_agent of 4"):
            await send_and_get_last_event(bob, rejected_request)
        async with a2a_harness.open_stock_client("travel", app="mallory") as other_agent:
            await send_and_get_task(other_agent)
        assert (await send_and_get_task(alice, task_id=tasks[0].id)).status.state == COMPLETED
        assert (
            await send_and_get_last_event(bob, rejected_request)
        ).task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED


async def test_concurrent_messages_cannot_exceed_the_quota(a2a_harness):
    scripted_executor = await a2a_harness.serve_agent("travel", request_input, quotas=Quotas(open_tasks_per_owner=5))
    async with a2a_harness.open_stock_client("travel") as client:
        outcomes = await asyncio.gather(*(send_and_get_task(client) for _ in range(40)), return_exceptions=True)
    assert 1 <= scripted_executor.runs <= 5
    assert sum("open_tasks_per_owner" in str(outcome) for outcome in outcomes) == 40 - scripted_executor.runs


async def test_messages_that_are_not_stored_yet_count_against_the_byte_quota(a2a_harness):
    may_finish = asyncio.Event()

    async def wait_then_finish(context, updater):
        await may_finish.wait()
        await complete_task(context, updater)

    scripted_executor = await a2a_harness.serve_agent(
        "travel", wait_then_finish, quotas=Quotas(stored_bytes_per_owner=350_000)
    )
    async with a2a_harness.open_stock_client("travel") as client:
        accepted_sends = asyncio.gather(*(send_and_get_task(client, "x" * 100_000) for _ in range(3)))

        async def has_started_all():
            return scripted_executor.runs == 3

        await wait_until(has_started_all)
        with pytest.raises(UnsupportedOperationError, match="stored_bytes_per_owner"):
            await send_and_get_task(client, "x" * 100_000)
        may_finish.set()
        await accepted_sends
        assert (await send_and_get_task(client)).status.state == COMPLETED


async def test_an_exceeded_context_quota_rejects_only_new_client_chosen_contexts(a2a_harness, broker):
    await a2a_harness.serve_agent("travel", complete_task, quotas=Quotas(stored_bytes_per_agent=100_000))
    async with a2a_harness.open_stock_client("travel") as client:
        await send_and_get_task(client, context_id="trip")
        earlier_contexts = Owner("contexts of another user", "contexts of app")
        state_store = FileStateStore(StateFile(broker.agent("travel")))
        await state_store.put("context", "key", "x" * 100_000, NEVER_EXPIRES, earlier_contexts)
        with pytest.raises(InvalidParamsError, match="contextIds that you chose have reached"):
            await send_and_get_task(client, context_id="another trip")
        for context_id in ("trip", ""):
            task = await send_and_get_task(client, context_id=context_id)
            assert task.status.state == COMPLETED


async def test_a_task_left_open_by_execute_is_continued_at_another_worker_only_in_its_chain(a2a_harness, broker):
    async def start_then_finish(context, updater):
        await (updater.complete() if context.current_task else updater.start_work())

    first_executor = await a2a_harness.serve_agent("travel", start_then_finish)
    async with (
        a2a_harness.open_stock_client("travel") as client,
        a2a_harness.open_stock_client("travel") as other_chain,
    ):
        task = await send_and_get_task(client)
        first_executor.slot.app = hopseal.a2a.serve(
            broker.agent("travel"), build_card(), ScriptedExecutor(start_then_finish)
        )
        with pytest.raises(UnsupportedOperationError, match="goes on by itself"):
            await send_and_get_task(other_chain, task_id=task.id)
        assert (await send_and_get_task(client, task_id=task.id)).status.state == COMPLETED


@pytest.mark.parametrize("quota", ["stored_bytes_per_owner", "stored_bytes_per_agent"])
@pytest.mark.parametrize("is_reply", [False, True], ids=["artifact", "reply"])
async def test_stored_bytes_are_limited_until_retention_frees_them(a2a_harness, advance_clock, quota, is_reply):
    async def send_large_response(context, updater):
        if is_reply:
            return await updater.event_queue.enqueue_event(build_agent_message(updater, "x" * 400_000))
        await updater.add_artifact([Part(text="x" * 400_000)])
        return await updater.complete()

    scripted_executor = await a2a_harness.serve_agent(
        "travel", send_large_response, quotas=Quotas(**{quota: 1_000_000})
    )
    async with a2a_harness.open_stock_client("travel") as client:
        for _ in range(3):
            await send_and_get_task(client)
        with pytest.raises(UnsupportedOperationError, match=f"{quota} of 1000000"):
            await send_and_get_task(client)
    async with a2a_harness.open_stock_client("travel", app="mallory") as other_agent:
        await send_and_get_task(other_agent)
    advance_clock(25 * 3600)
    async with a2a_harness.open_stock_client("travel") as client:

        async def is_accepted():
            with contextlib.suppress(UnsupportedOperationError):
                return await send_and_get_last_event(client, build_send_request())

        await wait_until(is_accepted)
    assert scripted_executor.runs == 5


@pytest.mark.broker(chain_seconds=7200)
async def test_a_finished_task_is_retained_until_its_retention_and_its_chain_expire(a2a_harness, advance_clock):
    await a2a_harness.serve_agent("travel", request_input_then_complete, retention_seconds=60, pause_seconds=86400)
    async with a2a_harness.open_stock_client("travel") as client:
        open_task = await send_and_get_task(client)
        waiting_task = await send_and_get_task(client)
        finished_task = await send_and_get_task(client, task_id=waiting_task.id)
        advance_clock(3600)
        await asyncio.sleep(2.2)  # Long enough for two purge runs.
        assert (await client.get_task(GetTaskRequest(id=finished_task.id))).status.state == COMPLETED
    advance_clock(3700)
    async with a2a_harness.open_stock_client("travel") as client:
        await wait_until_deleted(client, finished_task.id)
        assert (await send_and_get_task(client, task_id=open_task.id)).status.state == COMPLETED


async def test_a_repeated_message_whose_task_is_missing_is_not_run_again(a2a_harness, broker):
    first_executor = await a2a_harness.serve_agent("travel", complete_task, task_store=InMemoryTaskStore())
    send_request = build_send_request()
    async with a2a_harness.open_stock_client("travel") as client:
        await send_and_get_last_event(client, send_request)
        second_executor = ScriptedExecutor(complete_task)
        first_executor.slot.app = hopseal.a2a.serve(
            broker.agent("travel"), build_card(), second_executor, task_store=InMemoryTaskStore()
        )
        with pytest.raises(UnsupportedOperationError, match="has run before, but its result is not stored"):
            await send_and_get_last_event(client, send_request)
    assert first_executor.runs == 1
    assert second_executor.runs == 0


@pytest.mark.parametrize("max_page_bytes", [10**6, 1])
async def test_tasks_are_listed_newest_first_by_page_and_filter(a2a_harness, monkeypatch, max_page_bytes):
    monkeypatch.setattr(task_store, "MAX_PAGE_BYTES", max_page_bytes)
    await a2a_harness.serve_agent("travel", request_input_then_complete)
    async with a2a_harness.open_stock_client("travel") as client:

        async def list_task_ids(**filters):
            task_ids = []
            page_token = ""
            while page_token or not task_ids:
                page = await client.list_tasks(ListTasksRequest(page_size=2, page_token=page_token, **filters))
                assert 1 <= len(page.tasks) <= (1 if max_page_bytes == 1 else 2)
                task_ids = [*task_ids, *(task.id for task in page.tasks)]
                page_token = page.next_page_token
            assert page.total_size == len(task_ids)
            return task_ids

        task_ids = [(await send_and_get_task(client, context_id=f"trip-{index % 2}")).id for index in range(5)]
        finished_task = await send_and_get_task(client, task_id=task_ids[0])
        assert await list_task_ids() == [task_ids[index] for index in (0, 4, 3, 2, 1)]
        assert await list_task_ids(context_id="trip-1") == [task_ids[3], task_ids[1]]
        assert await list_task_ids(status=COMPLETED) == [finished_task.id]
        assert await list_task_ids(status_timestamp_after=finished_task.status.timestamp) == [finished_task.id]
        assert not (await client.list_tasks(ListTasksRequest(status_timestamp_after={"seconds": 2 * 10**11}))).tasks
        with pytest.raises(InvalidParamsError, match="pageToken"):
            await client.list_tasks(ListTasksRequest(page_token="abc"))


async def test_large_messages_are_processed_serially_and_do_not_block_small_messages(a2a_harness, monkeypatch):
    monkeypatch.setattr(request_limits, "IDLE_CHECK_SECONDS", 60)
    release_large = asyncio.Event()
    sizes = []

    async def record_size(context, updater):
        sizes.append(len(context.get_user_input()))
        if sizes[-1] > 100:
            await release_large.wait()
        await complete_task(context, updater)

    async def has_started():
        return sizes

    await a2a_harness.serve_agent("travel", record_size)
    async with (
        a2a_harness.open_stock_client("travel") as alice,
        a2a_harness.open_stock_client("travel", user="bob") as bob,
    ):
        large_sends = asyncio.gather(*(send_and_get_task(alice, "x" * 300_000) for _ in range(4)))
        await wait_until(has_started)
        assert (await send_and_get_task(bob, "Hi")).status.state == COMPLETED
        assert sizes == [300_000, 2]
        release_large.set()
        assert [task.status.state for task in await large_sends] == [COMPLETED] * 4


class TestEviction:
    @pytest.fixture
    async def evicted_delegation(self, a2a_harness, monkeypatch):
        """A task that waits for input, after the agent has released its request context."""
        monkeypatch.setattr(executor, "EVICT_AFTER_IDLE_SECONDS", 0.1)
        contexts = weakref.WeakSet()

        async def record_context(context, updater):
            contexts.add(context)
            await request_input_then_complete(context, updater)

        async def is_context_released():
            await asyncio.sleep(0.2)
            gc.collect()
            return not contexts

        self.scripted_executor = await a2a_harness.serve_agent("travel", record_context)
        self.chain = await a2a_harness.start_chain("travel")
        task = await (await self.chain.send(a2a_harness.url("travel"), "Go")).result()
        await wait_until(is_context_released)
        return task

    async def test_an_evicted_task_can_be_continued(self, evicted_delegation):
        await evicted_delegation.send("Lisbon")
        assert (await evicted_delegation.result()).text == "Done"

    async def test_cancelling_an_evicted_task_calls_the_executors_cancel(self, a2a_harness, evicted_delegation):
        cleaned_task_ids = []

        async def record_cancel(context, event_queue):
            cleaned_task_ids.append(context.task_id)

        self.scripted_executor.cancel = record_cancel
        async with a2a_harness.open_stock_client("travel") as client:
            assert (await client.cancel_task(CancelTaskRequest(id=evicted_delegation.task_id))).status.state == CANCELED
        assert cleaned_task_ids == [evicted_delegation.task_id]

    async def test_a_revocation_cancels_an_evicted_task(self, a2a_harness, evicted_delegation):
        await self.chain.end()
        async with a2a_harness.open_stock_client("travel") as client:
            assert "revoked" in str((await wait_for_task_state(client, evicted_delegation.task_id, CANCELED)).status)

    async def test_an_evicted_task_times_out(self, a2a_harness, evicted_delegation, advance_clock):
        advance_clock(3601)
        async with a2a_harness.open_stock_client("travel") as client:
            assert "waited too long" in str(
                (await wait_for_task_state(client, evicted_delegation.task_id, FAILED)).status
            )

    async def test_a_subscription_and_a_retained_updater_survive_eviction(self, a2a_harness, monkeypatch):
        updaters = []

        async def retain_updater(context, updater):
            updaters.append(updater)
            await updater.requires_auth()

        await a2a_harness.serve_agent("travel", retain_updater)
        async with (
            a2a_harness.open_stock_client("travel") as sender,
            a2a_harness.open_stock_client("travel", streaming=True) as client,
        ):
            events = client.subscribe(SubscribeToTaskRequest(id=(await send_and_get_task(sender)).id))
            await anext(events)
            monkeypatch.setattr(executor, "EVICT_AFTER_IDLE_SECONDS", 0)
            assert (await anext(events)).HasField("task")  # The stream now follows the stored task.
            await updaters[0].complete()
            assert [event.status_update.status.state async for event in events] == [COMPLETED]


async def test_a_callee_that_waits_for_input_is_cancelled_by_the_worker_that_continues_its_caller(
    a2a_harness, broker, alice
):
    async def delegate_then_finish(context, updater):
        if context.current_task:
            return await updater.failed()
        callee_task_ids.append((await hopseal.caller().delegate(a2a_harness.url("payments"), "Go")).task_id)
        return await updater.requires_input()

    async def pay_then_request_input(context, updater):
        await hopseal.caller().approve(hopseal.Payment("10", "EUR", hopseal.Payee("1", "Shop")))
        await updater.requires_input()

    async def record_cancel(context, event_queue):
        cancelled_task_ids.append(context.task_id)

    callee_task_ids = []
    cancelled_task_ids = []
    payments_executor = await a2a_harness.serve_agent("payments", pay_then_request_input)
    payments_executor.cancel = record_cancel
    first_executor = await a2a_harness.serve_agent("booking", delegate_then_finish)
    delegation = await a2a_harness.send("booking")
    await alice.approve((await wait_for_notices(delegation))[0].url)
    await delegation.result()
    first_executor.slot.app = hopseal.a2a.serve(
        broker.agent("booking"), build_card(), ScriptedExecutor(delegate_then_finish)
    )
    async with serve_app(first_executor.slot.app, bind_socket()), a2a_harness.open_stock_client("booking") as client:
        failed_task = await send_and_get_task(client, task_id=delegation.task_id)
    assert (await a2a_harness.list_approval_ids())[0] in failed_task.status.message.parts[-1].text
    assert cancelled_task_ids == callee_task_ids


async def test_a_generated_context_id_is_a_valid_session_id_and_is_restricted_to_its_owner(a2a_harness):
    await a2a_harness.serve_agent("travel", complete_task)
    async with (
        a2a_harness.open_stock_client("travel") as alice,
        a2a_harness.open_stock_client("travel", user="bob") as bob,
    ):
        context_id = (await send_and_get_task(alice)).context_id
        assert re.fullmatch("[a-z][a-z0-9-]{34}[a-z0-9]", context_id)
        with pytest.raises(InvalidParamsError, match="not available to you"):
            await send_and_get_task(bob, context_id=context_id)
        assert (await send_and_get_task(alice, context_id=context_id)).context_id == context_id


async def test_a_custom_context_id_generator_is_used_and_its_ids_have_owners(a2a_harness):
    await a2a_harness.serve_agent("travel", complete_task, context_id_generator=FixedIdGenerator())
    async with (
        a2a_harness.open_stock_client("travel") as alice,
        a2a_harness.open_stock_client("travel", user="bob") as bob,
    ):
        assert (await send_and_get_task(alice)).context_id == "session-1"
        with pytest.raises(InvalidParamsError, match="not available to you"):
            await send_and_get_task(bob, context_id="session-1")


def test_a_context_id_generator_that_would_be_ignored_is_rejected(broker):
    builder = SimpleRequestContextBuilder(context_id_generator=FixedIdGenerator())
    with pytest.raises(ValueError, match="Pass context_id_generator to serve"):
        hopseal.a2a.serve(
            broker.agent("travel"), build_card(), ScriptedExecutor(complete_task), request_context_builder=builder
        )


@pytest.mark.parametrize("attribute", ["_impl", "task_model", "owner_resolver"])
def test_a_renamed_a2a_sdk_attribute_fails_at_startup(broker, attribute):
    store = (
        InMemoryTaskStore() if attribute == "_impl" else DatabaseTaskStore(create_async_engine("sqlite+aiosqlite://"))
    )
    delattr(store, attribute)
    with pytest.raises(hopseal.HopsealError, match=f"This version of a2a-sdk has no .*{attribute}"):
        hopseal.a2a.serve(broker.agent("travel"), build_card(), ScriptedExecutor(complete_task), task_store=store)
