"""How a pause, a cancellation or a failure affects a task and its payments."""

import asyncio
import contextlib
import os
import resource
import time

import httpx
import pytest
import time_machine
from a2a.helpers import new_task_from_user_message, new_text_artifact, new_text_message
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import CancelTaskRequest, GetTaskRequest, Part, TaskState
from a2a.utils.errors import TaskNotCancelableError, UnsupportedOperationError

import hopseal
from hopseal_trip.payments import HOTEL, PRICE
from tests.support.a2a_harness import (
    BINDINGS,
    ScriptedExecutor,
    build_agent_message,
    build_card,
    full_mesh_config,
    send_and_get_task,
    wait_for_notices,
)
from tests.support.polling import wait_until

pytestmark = full_mesh_config
CANCELED = TaskState.TASK_STATE_CANCELED
FAILED = TaskState.TASK_STATE_FAILED


async def wait_for_approval_states(a2a_harness, *states):
    async def has_expected_states():
        return await a2a_harness.list_approvals() == list(states)

    await wait_until(has_expected_states)


async def test_a_denial_raises_at_the_originating_client(a2a_harness, alice):
    await a2a_harness.serve_chain()
    delegation = await a2a_harness.send("travel")
    await alice.deny((await wait_for_notices(delegation))[0].url)
    with pytest.raises(hopseal.NotApproved) as error_info:
        await delegation.result()
    assert error_info.value.reason == "denied"
    assert delegation.task.status.state == FAILED
    assert a2a_harness.charges == []


@pytest.mark.broker(approval_seconds=60)
async def test_an_expiry_raises_at_the_originating_client(a2a_harness, monkeypatch):
    monkeypatch.setattr("hopseal.client.decision_polling.LONG_POLL_SECONDS", 1)
    await a2a_harness.serve_chain()
    delegation = await a2a_harness.send("travel")
    await wait_for_notices(delegation)
    with time_machine.travel(time.time() + 61), pytest.raises(hopseal.NotApproved) as error_info:
        await delegation.result()
    assert error_info.value.reason == "expired"


async def test_a_cancellation_returns_only_after_the_approval_is_cancelled(a2a_harness):
    await a2a_harness.serve_chain()
    async with a2a_harness.open_stock_client("travel") as client:
        task = await client.cancel_task(CancelTaskRequest(id=(await send_and_get_task(client)).id))
    assert task.status.state == CANCELED
    assert await a2a_harness.list_approvals() == ["cancelled"]
    assert a2a_harness.charges == []


async def test_a_cancellation_that_races_the_approval_reports_every_redemption(a2a_harness, alice):
    await a2a_harness.serve_chain()
    reported_receipts = []
    for delay in (0, 0.01, 0.02, 0.03, 0.05, 0.08):
        delegation = await a2a_harness.send("travel")
        approval_task = asyncio.create_task(alice.approve((await wait_for_notices(delegation))[0].url))
        await asyncio.sleep(delay)
        await delegation.cancel()
        await asyncio.gather(approval_task, return_exceptions=True)
        reported_receipts += delegation.receipts
    states = await a2a_harness.list_approvals()
    assert set(states) <= {"cancelled", "redeemed"}
    assert len(reported_receipts) == states.count("redeemed")
    assert set(a2a_harness.charges) <= set(reported_receipts)


async def test_a_cancellation_after_the_redemption_reports_the_receipt(a2a_harness, alice):
    has_charged = asyncio.Event()

    async def pay_then_work(context, updater):
        a2a_harness.charges.append(await hopseal.caller().approve(PRICE))
        has_charged.set()
        await asyncio.Event().wait()

    await a2a_harness.serve_chain(pay_then_work)
    delegation = await a2a_harness.send("travel")
    await alice.approve((await wait_for_notices(delegation))[0].url)
    await has_charged.wait()
    await delegation.cancel()
    assert delegation.task.status.state == CANCELED
    assert list(delegation.receipts) == a2a_harness.charges
    assert a2a_harness.charges[0].id in delegation.text


async def test_an_executor_that_suppresses_cancellation_cannot_request_another_approval(a2a_harness):
    errors = []

    async def suppress_cancellation_and_retry(context, updater):
        caller = hopseal.caller()
        with contextlib.suppress(asyncio.CancelledError):
            await caller.approve(PRICE)
        errors.extend(await asyncio.gather(caller.approve(PRICE, key="again"), return_exceptions=True))
        await updater.complete()

    await a2a_harness.serve_agent("payments", suppress_cancellation_and_retry)
    delegation = await a2a_harness.send("payments")
    await wait_for_notices(delegation)
    await delegation.cancel()
    assert [type(error) for error in errors] == [hopseal.NoCaller]
    assert delegation.task.status.state == CANCELED
    assert await a2a_harness.list_approvals() == ["cancelled"]


async def test_a_cancellation_during_a_broker_outage_fails_the_task(a2a_harness, broker, monkeypatch):
    monkeypatch.setattr("hopseal.client.broker_client.RETRY_DELAYS", ())
    await a2a_harness.serve_chain()
    async with a2a_harness.open_stock_client("travel") as client:
        task = await send_and_get_task(client)
        async with broker.stopped():
            task = await client.cancel_task(CancelTaskRequest(id=task.id))
    assert task.status.state == FAILED
    assert "broker could not be told" in task.status.message.parts[0].text


async def test_a_replica_with_other_state_neither_claims_a_cancel_nor_runs_the_task_again(
    a2a_harness, broker, tmp_path
):
    store = InMemoryTaskStore()
    first = await a2a_harness.serve_agent("payments", a2a_harness.pay, task_store=store)
    second = ScriptedExecutor(a2a_harness.pay)
    delegation = await a2a_harness.send("payments")
    await wait_for_notices(delegation)
    broker.agent("payments").state_directory = tmp_path / "other-host"
    first.slot.app = hopseal.a2a.serve(broker.agent("payments"), build_card(), second, task_store=store)
    async with a2a_harness.open_stock_client("payments") as client:
        with pytest.raises(TaskNotCancelableError, match="does not run the task"):
            await client.cancel_task(CancelTaskRequest(id=delegation.task_id))
        with pytest.raises(UnsupportedOperationError, match="goes on by itself"):
            await send_and_get_task(client, task_id=delegation.task_id)
    await delegation.cancel()
    assert await a2a_harness.list_approvals() == ["cancelled"]
    assert second.runs == 0
    assert a2a_harness.charges == []


async def serve_two_payment_agents(a2a_harness):
    async def delegate_both_payments(context, updater):
        caller = hopseal.caller()
        await asyncio.gather(*(caller.delegate(a2a_harness.url("payments"), text) for text in ("Hotel", "Flight")))
        await updater.complete()

    await a2a_harness.serve_agent("booking", delegate_both_payments)
    await a2a_harness.serve_agent("payments", a2a_harness.pay)


async def test_concurrent_approvals_are_reported_together_and_resolved_independently(a2a_harness, alice):
    await serve_two_payment_agents(a2a_harness)
    delegation = await a2a_harness.send("booking")
    first, second = await wait_for_notices(delegation, 2)
    await alice.approve(first.url)
    assert await wait_for_notices(delegation, 1) == (second,)
    await alice.approve(second.url)
    assert len((await delegation.result()).receipts) == len(a2a_harness.charges) == 2


async def test_one_denial_cancels_its_sibling(a2a_harness, alice):
    await serve_two_payment_agents(a2a_harness)
    delegation = await a2a_harness.send("booking")
    await alice.deny((await wait_for_notices(delegation, 2))[0].url)
    with pytest.raises(hopseal.NotApproved):
        await delegation.result()
    assert await a2a_harness.list_approvals() == ["cancelled", "denied"]
    assert a2a_harness.charges == []


@pytest.mark.parametrize("should_complete", [True, False], ids=["completes", "returns"])
async def test_returning_from_execute_cancels_pending_approvals(a2a_harness, should_complete):
    may_return = asyncio.Event()
    background_tasks = []

    async def start_background_approval(context, updater):
        background_tasks.append(asyncio.create_task(hopseal.caller().approve(PRICE)))
        await may_return.wait()
        await (updater.complete() if should_complete else updater.requires_input())

    await a2a_harness.serve_agent("payments", start_background_approval)
    delegation = await a2a_harness.send("payments")
    await wait_for_notices(delegation)
    may_return.set()
    assert (await delegation.result()).needs_input != should_complete
    assert await a2a_harness.list_approvals() == ["cancelled"]
    with pytest.raises(hopseal.NoCaller):
        await background_tasks[0]


async def test_a_task_that_a2a_sdk_fails_has_its_execution_cancelled(a2a_harness):
    may_fail = asyncio.Event()

    async def append_to_missing_artifact(context, updater):
        payment_task = asyncio.create_task(hopseal.caller().approve(PRICE))
        await may_fail.wait()
        await updater.add_artifact([Part(text="more")], artifact_id="never made", append=True)
        await payment_task

    await a2a_harness.serve_agent("payments", append_to_missing_artifact)
    async with a2a_harness.open_stock_client("payments") as client:
        task = await send_and_get_task(client)
        may_fail.set()
        await wait_for_approval_states(a2a_harness, "cancelled")
        assert (await client.get_task(GetTaskRequest(id=task.id))).status.state == FAILED


@pytest.mark.parametrize("binding", BINDINGS)
async def test_a_message_during_a_pause_is_rejected_and_not_executed(a2a_harness, alice, binding):
    scripted_executor = await a2a_harness.serve_agent("payments", a2a_harness.pay)
    delegation = await a2a_harness.send("payments")
    (notice,) = await wait_for_notices(delegation)
    async with a2a_harness.open_stock_client("payments", binding, streaming=True) as client:
        with pytest.raises(UnsupportedOperationError, match="goes on by itself"):
            await send_and_get_task(client, task_id=delegation.task_id)
        await alice.approve(notice.url)
        await delegation.result()
        with pytest.raises(UnsupportedOperationError, match=r"terminal|completed"):
            await send_and_get_task(client, task_id=delegation.task_id)
    assert scripted_executor.runs == 1
    assert len(a2a_harness.charges) == 1


async def test_concurrent_follow_ups_do_not_rerun_a_finished_task(a2a_harness):
    async def request_input_then_sleep(context, updater):
        if context.current_task:
            return await updater.complete()
        await updater.requires_input()
        return await asyncio.sleep(0.3)  # Both follow-up messages queue behind this execution.

    scripted_executor = await a2a_harness.serve_agent("payments", request_input_then_sleep)
    async with a2a_harness.open_stock_client("payments") as client:
        task = await send_and_get_task(client)
        results = await asyncio.gather(
            *(send_and_get_task(client, task_id=task.id) for _ in range(2)), return_exceptions=True
        )
    assert TaskState.TASK_STATE_COMPLETED in [result.status.state for result in results if hasattr(result, "status")]
    assert scripted_executor.runs == 2


async def test_progress_does_not_hide_a_pause(a2a_harness, alice):
    may_report = asyncio.Event()
    has_reported = asyncio.Event()

    async def report_progress_during_pause(context, updater):
        payment_task = asyncio.create_task(a2a_harness.pay(context, updater))
        await may_report.wait()
        await updater.start_work(build_agent_message(updater, "Still here"))
        has_reported.set()
        await payment_task

    await a2a_harness.serve_agent("payments", report_progress_during_pause)
    async with a2a_harness.open_stock_client("payments") as client:
        task = await send_and_get_task(client)
        may_report.set()
        await has_reported.wait()
        assert (await client.get_task(GetTaskRequest(id=task.id))).status == task.status


@pytest.mark.parametrize("publishes_task", [False, True], ids=["a message", "its own task"])
async def test_an_event_after_a_pause_is_merged_into_the_task(a2a_harness, alice, publishes_task):
    async def pay_then_publish_event(context, updater):
        await hopseal.caller().approve(PRICE)
        event = new_text_message("Paid")
        if publishes_task:
            event = new_task_from_user_message(context.message)
            event.status.state = TaskState.TASK_STATE_COMPLETED
            event.artifacts.append(new_text_artifact("payment", "Paid"))
        await updater.event_queue.enqueue_event(event)

    await a2a_harness.serve_agent("payments", pay_then_publish_event)
    delegation = await a2a_harness.send("payments")
    await alice.approve((await wait_for_notices(delegation))[0].url)
    assert (await delegation.result()).text == "Paid"
    assert len(delegation.receipts) == 1


async def test_approve_returns_once_for_a_payment_unless_the_key_differs(a2a_harness, alice):
    outcomes = []

    async def approve_repeatedly(context, updater):
        caller = hopseal.caller()
        outcomes.extend(await asyncio.gather(caller.approve(PRICE), caller.approve(PRICE), return_exceptions=True))
        equivalent_payment = hopseal.Payment("412.5", "EUR", payee=HOTEL, description="Something else")
        outcomes.extend(await asyncio.gather(caller.approve(equivalent_payment), return_exceptions=True))
        outcomes.append(await caller.approve(PRICE, key="second room"))
        await updater.complete()

    await a2a_harness.serve_agent("payments", approve_repeatedly)
    delegation = await a2a_harness.send("payments")
    async for notices in delegation.follow():
        for notice in notices:
            await alice.approve(notice.url)
    first, second = [outcome for outcome in outcomes if isinstance(outcome, hopseal.Receipt)]
    assert [outcome.receipt for outcome in outcomes if isinstance(outcome, hopseal.AlreadyRedeemed)] == [first, first]
    assert {first, second} == set(delegation.receipts)
    assert await a2a_harness.list_approvals() == ["redeemed", "redeemed"]


async def test_a_task_continued_from_a_later_chain_does_not_pay_again(a2a_harness, alice):
    async def pay_then_request_input(context, updater):
        a2a_harness.charges.append(await hopseal.caller().approve(PRICE))
        await updater.requires_input()

    await a2a_harness.serve_agent("payments", pay_then_request_input)
    delegation = await a2a_harness.send("payments")
    await alice.approve((await wait_for_notices(delegation))[0].url)
    await delegation.result()
    async with a2a_harness.open_stock_client("payments") as client:
        continued_task = await send_and_get_task(client, task_id=delegation.task_id)
    assert "redeemed already" in continued_task.status.message.parts[0].text
    assert await a2a_harness.list_approvals() == ["redeemed"]
    assert len(a2a_harness.charges) == 1


async def test_a_worker_that_outlives_execute_cannot_act_as_its_user(a2a_harness):
    jobs = asyncio.Queue()
    outcomes = asyncio.Queue()
    workers = []

    async def run_worker(first_caller):
        await jobs.get()
        with pytest.raises(hopseal.NoCaller):
            hopseal.caller()
        outcomes.put_nowait(await asyncio.gather(first_caller.approve(PRICE), return_exceptions=True))

    async def enqueue_job(context, updater):
        if workers:
            jobs.put_nowait("Bob's job")
        else:
            workers.append(asyncio.create_task(run_worker(hopseal.caller())))
        await updater.complete()

    await a2a_harness.serve_agent("payments", enqueue_job)
    for user in ("alice", "bob"):
        await (await a2a_harness.send("payments", user=user)).result()
    await workers[0]
    assert [type(error) for error in outcomes.get_nowait()] == [hopseal.NoCaller]
    assert await a2a_harness.list_approvals() == []


async def test_a_pause_survives_a_broker_restart(a2a_harness, broker, alice):
    await a2a_harness.serve_chain()
    delegation = await a2a_harness.send("travel")
    (notice,) = await wait_for_notices(delegation)
    async with broker.stopped():
        await asyncio.sleep(1.5)
    await alice.approve(notice.url)
    assert (await delegation.result()).text == "Paid"
    assert len(a2a_harness.charges) == 1


@pytest.mark.parametrize(
    "response_field", ["auth_req_id", "authorization_details", "receipt"], ids=["request", "poll", "redeem"]
)
async def test_a_lost_broker_response_results_in_exactly_one_payment(a2a_harness, alice, monkeypatch, response_field):
    original_post = httpx.AsyncClient.post
    dropped_urls = []

    async def drop_first_response(self, url, **options):
        response = await original_post(self, url, **options)
        if (
            not dropped_urls
            and "client_assertion" in options.get("data", ())
            and f'"{response_field}":' in response.text
        ):
            dropped_urls.append(url)
            raise httpx.ReadError("lost")
        return response

    monkeypatch.setattr(httpx.AsyncClient, "post", drop_first_response)
    await a2a_harness.serve_agent("payments", a2a_harness.pay)
    delegation = await a2a_harness.send("payments")
    await alice.approve((await wait_for_notices(delegation))[0].url)
    await delegation.result()
    assert len(dropped_urls) == 1
    assert len(a2a_harness.charges) == 1
    assert await a2a_harness.list_approvals() == ["redeemed"]


@pytest.mark.broker(max_pending=1000, max_asks_per_hour=1000)
async def test_many_pending_approvals_block_no_request_and_each_is_charged_once(a2a_harness, alice):
    pause_count = int(os.environ.get("PAUSES", "150"))  # Exceeds httpx's default pool size and one inbox page.
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(4096, soft_limit), hard_limit))
    await a2a_harness.serve_agent("payments", a2a_harness.pay)
    async with a2a_harness.open_stock_client("payments") as client:
        tasks = [await send_and_get_task(client) for _ in range(pause_count + 1)]
        cancelled = await client.cancel_task(CancelTaskRequest(id=tasks[-1].id))
    assert cancelled.status.state == CANCELED
    assert await a2a_harness.list_approvals() == ["cancelled"] + ["pending"] * pause_count
    for url in await alice.inbox():
        await alice.approve(url)

    async def has_all_charges():
        return len(a2a_harness.charges) >= pause_count

    await wait_until(has_all_charges)
    assert len({receipt.id for receipt in a2a_harness.charges}) == len(a2a_harness.charges) == pause_count


@pytest.mark.broker(hop_seconds=30)
async def test_pauses_and_slow_work_survive_hop_expiry(a2a_harness, alice):
    """Runs in real time, because event loop timers schedule the lease exchanges."""
    may_pay = asyncio.Event()

    async def pay_after_optional_wait(context, updater):
        if context.get_user_input() == "slowly":
            await updater.start_work()
            await may_pay.wait()
        await a2a_harness.pay(context, updater)

    await a2a_harness.serve_chain(pay_after_optional_wait)
    approved_delegation, cancelled, slow_delegation = [
        await a2a_harness.send("travel", text) for text in ("now", "now", "slowly")
    ]
    (notice,) = await wait_for_notices(approved_delegation)
    await wait_for_notices(cancelled)
    await asyncio.sleep(31)
    may_pay.set()
    await cancelled.cancel()
    await alice.approve(notice.url)
    await alice.approve((await wait_for_notices(slow_delegation))[0].url)
    assert [(await task.result()).text for task in (approved_delegation, slow_delegation)] == ["Paid", "Paid"]
    assert cancelled.task.status.state == CANCELED
    assert await a2a_harness.list_approvals() == ["cancelled", "redeemed", "redeemed"]


async def test_a_task_may_repeat_an_approval_request_that_it_cancelled(a2a_harness, alice):
    async def withdraw_then_pay(context, updater):
        first = asyncio.create_task(hopseal.caller().approve(PRICE))
        await alice.wait_for_next_request()
        first.cancel()
        await asyncio.wait([first])
        has_withdrawn.set()
        await a2a_harness.pay(context, updater)

    has_withdrawn = asyncio.Event()
    await a2a_harness.serve_agent("payments", withdraw_then_pay)
    delegation = await a2a_harness.send("payments")
    await has_withdrawn.wait()
    await alice.approve(await alice.wait_for_next_request())
    assert (await delegation.result()).text == "Paid"
    assert await a2a_harness.list_approvals() == ["cancelled", "redeemed"]
