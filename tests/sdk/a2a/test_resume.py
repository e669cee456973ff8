"""`serve(resume=True)`: what a task's second execution finds after its agent was shut down."""

import asyncio
import contextlib
import sqlite3
import time

import pytest
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import Part, TaskState
from fastapi import FastAPI

import hopseal
from hopseal.a2a.client.remote_task import RemoteTask
from hopseal.a2a.protocol import consent_extension
from hopseal.a2a.server import execution, plugin
from hopseal.a2a.server.cluster.task_registry import TaskRegistry
from hopseal.a2a.server.message_deduplication import MessageDeduplicator
from hopseal.server.state_store import StateUnavailable
from hopseal_trip.payments import PRICE
from tests.support.a2a_harness import build_agent_message, build_card, full_mesh_config, wait_for_notices
from tests.support.polling import wait_until
from tests.support.restartable_agent import RestartableAgent

pytestmark = full_mesh_config

OTHER_PRICE = hopseal.Payment("500.00", "EUR", payee=PRICE.payee)


@pytest.fixture
async def start_agent(broker, monkeypatch):
    monkeypatch.setattr(plugin, "TICK_SECONDS", 0.05)
    agents = []

    async def start_agent(name, body, **options):
        agent = RestartableAgent(broker, name, body)
        agents.append(agent)
        await broker.host(name, agent)
        await agent.start(**options)
        return agent

    yield start_agent
    for agent in agents:
        await agent.stop()


class Breakpoint:
    """Blocks a first execution until its agent is shut down."""

    def __init__(self):
        self.is_reached = asyncio.Event()

    async def block_first_execution(self):
        if not hopseal.caller().is_resumed:
            self.is_reached.set()
            await asyncio.Event().wait()

    async def restart_when_reached(self, agent):
        await asyncio.wait_for(self.is_reached.wait(), 30)
        await agent.restart()


async def wait_for_run_count(agent, run_count):
    async def has_run():
        return agent.executor.runs == run_count

    await wait_until(has_run)


def find_state_file(tmp_path):
    (state_file,) = (tmp_path / "user-state").rglob("*.sqlite3")
    return state_file


async def complete_with_text(task, text):
    await task.add_artifact([Part(text=text)])
    await task.complete()


async def test_a_deploy_of_every_agent_during_a_pause_is_invisible(a2a_harness, broker, start_agent, alice):
    callers = []

    async def pay(context, task):
        caller = hopseal.caller()
        callers.append((context.message.message_id, context.current_task, caller.path, caller.is_resumed))
        await task.add_artifact([Part(text="Quote")])
        await a2a_harness.pay(context, task)

    agents = [
        await start_agent("travel", a2a_harness.relay("booking")),
        await start_agent("booking", a2a_harness.relay("payments")),
        await start_agent("payments", pay),
    ]
    chain = await a2a_harness.start_chain("travel")
    (notice,) = await wait_for_notices(await chain.send(a2a_harness.url("travel"), "Go"))
    for agent in agents:
        await agent.restart()
        await wait_for_run_count(agent, 2)
    assert await a2a_harness.list_approvals() == ["pending"]

    delegation = hopseal.Chain.resume(broker.agent("app"), chain.save()).tasks[-1]
    assert [notice.url for notice in await wait_for_notices(delegation)] == [notice.url]
    await alice.approve(notice.url)
    assert (await delegation.result()).text == "Quote"
    assert delegation.is_outcome_known
    assert [receipt.id for receipt in (*delegation.receipts, *a2a_harness.charges)] == [notice.approval_id] * 2
    first, second = callers
    assert (first, second) == ((*first[:3], False), (*first[:3], True))
    assert [agent.executor.runs for agent in agents] == [2, 2, 2]


@pytest.mark.parametrize("is_up_to", [False, True])
async def test_a_redeemed_approval_returns_its_receipt_once_more(a2a_harness, start_agent, alice, is_up_to):
    breakpoint_, receipts, amounts = Breakpoint(), [], ["400.00"]

    async def get_amount():
        return amounts.pop()

    async def pay(context, task):
        caller = hopseal.caller()
        payment = hopseal.Payment("412.50", "EUR", payee=PRICE.payee, up_to=is_up_to, description=f"{len(receipts)}")
        receipts.append(await caller.approve(payment, amount=get_amount if is_up_to else None))
        await breakpoint_.block_first_execution()
        with pytest.raises(hopseal.AlreadyRedeemed):
            await caller.approve(payment, amount=get_amount if is_up_to else None)
        await complete_with_text(task, "Paid")

    payments = await start_agent("payments", pay)
    delegation = await a2a_harness.send("payments")
    await alice.approve((await wait_for_notices(delegation))[0].url)
    await breakpoint_.restart_when_reached(payments)
    assert (await delegation.result()).text == "Paid"
    assert receipts == [*delegation.receipts] * 2
    assert await a2a_harness.list_approvals() == ["redeemed"]


async def test_other_details_get_their_own_approval_and_both_receipts_are_reported(a2a_harness, start_agent, alice):
    breakpoint_, receipts = Breakpoint(), []

    async def pay(context, task):
        caller = hopseal.caller()
        receipts.append(await caller.approve(OTHER_PRICE if caller.is_resumed else PRICE))
        await breakpoint_.block_first_execution()
        await task.complete()

    payments = await start_agent("payments", pay)
    delegation = await a2a_harness.send("payments")
    await alice.approve((await wait_for_notices(delegation))[0].url)
    await breakpoint_.restart_when_reached(payments)
    await alice.approve(await alice.wait_for_next_request())
    await delegation.result()
    assert [receipt.details.amount for receipt in receipts] == [PRICE.amount, OTHER_PRICE.amount]
    assert {receipt.id for receipt in delegation.receipts} == {receipt.id for receipt in receipts}


async def test_a_key_is_not_reused_for_other_details(a2a_harness, start_agent, alice):
    breakpoint_ = Breakpoint()

    async def pay(context, task):
        caller = hopseal.caller()
        try:
            await caller.approve(OTHER_PRICE if caller.is_resumed else PRICE, key="order-1")
        except hopseal.BrokerError as error:
            return await complete_with_text(task, error.answer["reason"])
        return await breakpoint_.block_first_execution()

    payments = await start_agent("payments", pay)
    delegation = await a2a_harness.send("payments")
    await alice.approve((await wait_for_notices(delegation))[0].url)
    await breakpoint_.restart_when_reached(payments)
    assert (await delegation.result()).text == "request_key_reused"
    assert len(delegation.receipts) == 1


@pytest.mark.parametrize("resumed_agent", ["booking", "payments"])
async def test_what_the_second_execution_does_not_claim_is_cancelled(a2a_harness, start_agent, resumed_agent):
    def skip_when_resumed(body):
        async def run_body(context, task):
            await (complete_with_text(task, "Skipped") if hopseal.caller().is_resumed else body(context, task))

        return run_body

    agents = {
        "booking": await start_agent("booking", skip_when_resumed(a2a_harness.relay("payments"))),
        "payments": await start_agent("payments", skip_when_resumed(a2a_harness.pay)),
    }
    delegation = await a2a_harness.send(resumed_agent)
    await wait_for_notices(delegation)
    await agents[resumed_agent].restart()

    async def is_cancelled():
        return await a2a_harness.list_approvals() == ["cancelled"]

    await wait_until(is_cancelled)
    assert (await delegation.result()).text == "Skipped"


async def test_a_key_reattaches_a_reworded_delegation(a2a_harness, start_agent, alice):
    async def book(context, task):
        text = f"Pay, attempt {booking.executor.runs}"
        result = await hopseal.caller().delegate(a2a_harness.url("payments"), text, key="hotel")
        await complete_with_text(task, result.text)

    booking = await start_agent("booking", book)
    payments = await a2a_harness.serve_agent("payments", a2a_harness.pay)
    delegation = await a2a_harness.send("booking")
    (notice,) = await wait_for_notices(delegation)
    await booking.stop()
    await alice.approve(notice.url)
    await booking.start()
    assert (await delegation.result()).text == "Paid"
    assert (payments.runs, len(a2a_harness.charges), len(delegation.receipts)) == (1, 1, 1)


async def test_finished_delegations_return_their_results_in_order(a2a_harness, start_agent):
    breakpoint_, outcomes = Breakpoint(), []

    async def respond(context, task):
        text = context.get_user_input()
        if text == "reply":
            await task.event_queue.enqueue_event(build_agent_message(task, f"reply {payments.runs}"))
        elif text == "ask":
            await task.requires_input(build_agent_message(task, "Where to?"))
        elif text == "fail":
            await task.failed(build_agent_message(task, "Sold out"))
        else:
            await complete_with_text(task, text)

    async def book(context, task):
        caller, url = hopseal.caller(), a2a_harness.url("payments")
        results = [await caller.delegate(url, text) for text in ("reply", "reply", "ask")]
        results.append(await caller.delegate(url, "Lisbon", task=results[-1].task_id))
        with pytest.raises(hopseal.DelegationFailed, match="Sold out"):
            await caller.delegate(url, "fail")
        with pytest.raises(hopseal.BrokerError):
            await caller.delegate(a2a_harness.url("travel"), "No edge")
        outcomes.append([(result.text, result.needs_input, result.is_outcome_known) for result in results])
        await breakpoint_.block_first_execution()
        await complete_with_text(task, "Booked")

    payments = await a2a_harness.serve_agent("payments", respond)
    booking = await start_agent("booking", book)
    sending = asyncio.create_task(a2a_harness.send("booking"))  # No task exists before the restart.
    await breakpoint_.restart_when_reached(booking)
    assert (await (await sending).result()).text == "Booked"
    expected = [("reply 1", False, True), ("reply 2", False, True), ("Where to?", True, False), ("Lisbon", False, True)]
    assert outcomes == [expected, expected]
    assert (payments.runs, booking.executor.runs) == (5, 2)


async def test_a_reply_without_a_task_reaches_the_caller_after_a_restart(a2a_harness, start_agent):
    breakpoint_ = Breakpoint()

    async def reply(context, task):
        await breakpoint_.block_first_execution()
        await task.event_queue.enqueue_event(build_agent_message(task, "Hello"))

    travel = await start_agent("travel", reply)
    sending = asyncio.create_task(a2a_harness.send("travel"))
    await breakpoint_.restart_when_reached(travel)
    assert ((await sending).text, (await sending).task, travel.executor.runs) == ("Hello", None, 2)


async def test_a_follow_up_resumes_with_its_own_message_and_can_ask_again(a2a_harness, start_agent):
    breakpoint_, inputs = Breakpoint(), []

    async def converse(context, task):
        inputs.append((context.get_user_input(), context.current_task and len(context.current_task.artifacts)))
        await task.add_artifact([Part(text=context.get_user_input())])
        if context.get_user_input() == "second":
            await breakpoint_.block_first_execution()
        await (task.complete() if context.get_user_input() == "third" else task.requires_input())

    travel = await start_agent("travel", converse)
    delegation = await (await a2a_harness.send("travel", "first")).result()
    await delegation.send("second")
    await breakpoint_.restart_when_reached(travel)
    assert (await delegation.result()).needs_input
    await delegation.send("third")
    assert (await delegation.result()).text == "first\nsecond\nthird"
    assert inputs == [("first", None), ("second", 1), ("second", 1), ("third", 2)]


@pytest.mark.parametrize("is_redeemed", [False, True])
async def test_a_cancellation_while_the_agent_is_down_prevents_the_resume(a2a_harness, start_agent, alice, is_redeemed):
    breakpoint_ = Breakpoint()

    async def pay(context, task):
        await hopseal.caller().approve(PRICE)
        await breakpoint_.block_first_execution()

    payments = await start_agent("payments", pay)
    chain = await a2a_harness.start_chain("payments")
    delegation = await chain.send(a2a_harness.url("payments"), "Go")
    (notice,) = await wait_for_notices(delegation)
    if is_redeemed:
        await alice.approve(notice.url)
        await breakpoint_.is_reached.wait()
    await payments.stop()
    await delegation.cancel()
    await payments.start()
    with pytest.raises(hopseal.NotApproved) as error_info:
        await chain.tasks[-1].result()
    assert (error_info.value.reason, len(error_info.value.receipts)) == ("cancelled", is_redeemed)
    assert payments.executor.runs == 1


async def test_a_resumed_task_can_be_cancelled(a2a_harness, start_agent):
    payments = await start_agent("payments", a2a_harness.pay)
    delegation = await a2a_harness.send("payments")
    await wait_for_notices(delegation)
    await payments.restart()
    await wait_for_run_count(payments, 2)
    await delegation.cancel()
    assert delegation.task.status.state == TaskState.TASK_STATE_CANCELED
    assert await a2a_harness.list_approvals() == ["cancelled"]


@pytest.mark.parametrize("reason", ["denied", "expired"])
async def test_an_approval_that_closed_while_the_agent_was_down_is_not_requested_again(
    a2a_harness, start_agent, alice, advance_clock, reason
):
    async def pay(context, task):
        await hopseal.caller().approve(PRICE, timeout=45)

    payments = await start_agent("payments", pay)
    delegation = await a2a_harness.send("payments")
    (notice,) = await wait_for_notices(delegation)
    assert notice.expires_at <= time.time() + 45
    await payments.stop()
    if reason == "denied":
        await alice.deny(notice.url)
    else:
        advance_clock(60)
    await payments.start()
    with pytest.raises(hopseal.NotApproved) as error_info:
        await delegation.result()
    assert (error_info.value.reason, len(await a2a_harness.list_approvals())) == (reason, 1)


@pytest.mark.broker(chain_seconds=86400)
async def test_a_task_whose_lease_expired_with_no_approval_open_is_not_resumed(a2a_harness, start_agent, advance_clock):
    async def work(context, task):
        await task.start_work()
        await asyncio.Event().wait()

    travel = await start_agent("travel", work)
    delegation = await a2a_harness.send("travel")
    await travel.stop()
    advance_clock(2 * 3600)
    await travel.start()
    with pytest.raises(hopseal.DelegationFailed, match="authority expired"):
        await delegation.result()
    assert travel.executor.runs == 1


async def test_a_deploy_without_resume_fails_the_task_and_cancels_its_approval(a2a_harness, start_agent):
    payments = await start_agent("payments", a2a_harness.pay)
    delegation = await a2a_harness.send("payments")
    await wait_for_notices(delegation)
    await payments.restart(resume=False)
    with pytest.raises(hopseal.DelegationFailed, match="The agent was stopped"):
        await delegation.result()
    assert (payments.executor.runs, await a2a_harness.list_approvals()) == (1, ["cancelled"])


async def test_a_caller_gives_up_after_reconnect_timeout(a2a_harness, start_agent):
    async def work(context, task):
        await task.start_work()
        await asyncio.Event().wait()

    travel = await start_agent("travel", work)
    chain = await a2a_harness.start_chain("travel")
    delegation = await chain.send(a2a_harness.url("travel"), "Go", reconnect_timeout=0.2)
    assert consent_extension.declares_resume(delegation.card)
    await travel.stop()
    with pytest.raises(hopseal.DelegationFailed, match="agent is running") as error_info:
        await delegation.result()
    assert error_info.value.is_outcome_known


async def test_a_resumable_caller_waits_for_a_callee_that_it_has_never_reached(a2a_harness, start_agent, caplog):
    async def is_retrying():
        return "Retrying for up to 300 s" in caplog.text

    await start_agent("booking", a2a_harness.relay("payments"))
    payments = await start_agent("payments", lambda context, task: complete_with_text(task, "Done"))
    await payments.stop()
    delegation = await a2a_harness.send("booking")
    await wait_until(is_retrying)
    await payments.start()
    assert (await delegation.result()).text == "Done"


@pytest.mark.broker(
    agents={"payments": {"may_ask": {"payment": "payments:charge", "private_input": "payments:charge"}}}
)
async def test_private_input_is_not_stored_and_the_execution_state_is_deleted(
    a2a_harness, start_agent, alice, tmp_path
):
    breakpoint_ = Breakpoint()

    async def read_passport(context, task):
        values = await hopseal.caller().private_input(passport="Passport number")
        await breakpoint_.block_first_execution()
        await complete_with_text(task, str(values["passport"].reveal() == "X1234567"))

    async def is_state_deleted():
        with contextlib.closing(sqlite3.connect(find_state_file(tmp_path))) as connection:
            return not connection.execute("SELECT 1 FROM guards WHERE kind IN ('run', 'request', 'result')").fetchall()

    payments = await start_agent("payments", read_passport)
    delegation = await a2a_harness.send("payments")
    await alice.approve((await wait_for_notices(delegation))[0].url, passport="X1234567")
    await breakpoint_.is_reached.wait()
    await payments.stop()
    state_files = [path for path in (tmp_path / "user-state").rglob("*") if path.is_file()]
    assert not any(b"X1234567" in path.read_bytes() for path in state_files)
    await payments.start()
    assert (await delegation.result()).text == "True"
    await wait_until(is_state_deleted)


async def test_a_key_with_other_details_replaces_its_pending_approval(a2a_harness, start_agent, alice):
    async def pay(context, task):
        caller = hopseal.caller()
        receipt = await caller.approve(OTHER_PRICE if caller.is_resumed else PRICE, key="order-1")
        await complete_with_text(task, receipt.amount)

    async def is_replaced():
        return await a2a_harness.list_approvals() == ["cancelled", "pending"]

    payments = await start_agent("payments", pay)
    delegation = await a2a_harness.send("payments")
    await wait_for_notices(delegation)
    await payments.restart()
    await wait_until(is_replaced)
    await alice.approve(await alice.wait_for_next_request())
    assert (await delegation.result()).text == OTHER_PRICE.amount


@pytest.mark.parametrize("call", ["approve", "delegate"])
@pytest.mark.broker(agents={"booking": {"may_ask": {"payment": "payments:charge"}}})
async def test_a_call_that_timed_out_is_not_made_again(a2a_harness, start_agent, alice, call):
    breakpoint_, deadlines = Breakpoint(), []

    async def pay_fallback(context, task):
        caller, url = hopseal.caller(), a2a_harness.url("payments")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                deadlines.append(deadline)
                await (caller.approve(PRICE) if call == "approve" else caller.delegate(url, "Go"))
        receipt = await caller.approve(OTHER_PRICE)
        await breakpoint_.block_first_execution()
        await complete_with_text(task, receipt.amount)

    async def is_fallback_pending():
        return await a2a_harness.list_approvals() == ["cancelled", "pending"]

    await a2a_harness.serve_agent("payments", a2a_harness.pay)
    booking = await start_agent("booking", pay_fallback)
    delegation = await a2a_harness.send("booking")
    await wait_for_notices(delegation)
    deadlines[0].reschedule(0)
    await wait_until(is_fallback_pending)
    await alice.approve(await alice.wait_for_next_request())
    await breakpoint_.restart_when_reached(booking)
    assert (await delegation.result()).text == OTHER_PRICE.amount
    assert await a2a_harness.list_approvals() == ["cancelled", "redeemed"]


@pytest.mark.parametrize("resume", [True, False])
async def test_a_state_store_outage_at_the_redemption_does_not_lose_the_charge(
    a2a_harness, start_agent, alice, monkeypatch, resume
):
    async def fail_then_save(registry, execution):
        if failures:
            raise failures.pop()
        await save_execution(registry, execution)

    await start_agent("payments", a2a_harness.pay, resume=resume)
    delegation = await a2a_harness.send("payments")
    (notice,) = await wait_for_notices(delegation)
    failures, save_execution = [StateUnavailable("Locked.")] * (3 if resume else 1), TaskRegistry.save_execution
    monkeypatch.setattr(TaskRegistry, "save_execution", fail_then_save)
    monkeypatch.setattr(execution, "STORE_RETRY_SECONDS", 0)
    await alice.approve(notice.url)
    assert ((await delegation.result()).text, len(a2a_harness.charges), failures) == ("Paid", 1, [])


async def test_a_mounted_agent_resumes_at_start_up(a2a_harness, start_agent):
    payments = await start_agent("payments", a2a_harness.pay)
    await wait_for_notices(await a2a_harness.send("payments"))
    await payments.stop()
    agent_app = hopseal.a2a.serve(payments.agent, build_card(), payments.executor, resume=True)
    outer_app = FastAPI(lifespan=agent_app.lifespan)
    outer_app.mount("/", agent_app)
    async with outer_app.router.lifespan_context(outer_app):
        await wait_for_run_count(payments, 2)
    assert await a2a_harness.list_approvals() == ["pending"]


@pytest.mark.parametrize(
    ("assignment", "expected_state"),
    [
        ("'$.checkpoint', replace(value ->> 'checkpoint', '\"call_digest', '\"x\": 1, \"call_digest')", "COMPLETED"),
        ("'$.checkpoint', '{}'", "FAILED"),
        ("'$.is_cancelled', json('true')", "CANCELED"),
    ],
    ids=["unknown member", "unreadable", "interrupted cancellation"],
)
async def test_a_stored_entry_decides_the_outcome(
    a2a_harness, start_agent, alice, tmp_path, assignment, expected_state
):
    payments = await start_agent("payments", a2a_harness.pay)
    delegation = await a2a_harness.send("payments")
    (notice,) = await wait_for_notices(delegation)
    await payments.stop()
    with contextlib.closing(sqlite3.connect(find_state_file(tmp_path), autocommit=True)) as connection:
        connection.execute(f"UPDATE guards SET value = json_set(value, {assignment}) WHERE kind = 'run'")
    await alice.approve(notice.url)
    await payments.start()
    async for _ in delegation.follow():
        pass
    assert TaskState.Name(delegation.task.status.state) == f"TASK_STATE_{expected_state}"
    assert len(a2a_harness.charges) == (expected_state == "COMPLETED")


def block_first_call(monkeypatch, owner, name):
    """Returns an event that is set when the first call of the method has begun. That call never returns."""
    method, is_blocked = getattr(owner, name), asyncio.Event()

    async def block_or_call(*args, **kwargs):
        if not is_blocked.is_set():
            is_blocked.set()
            await asyncio.Event().wait()
        return await method(*args, **kwargs)

    monkeypatch.setattr(owner, name, block_or_call)
    return is_blocked


@pytest.mark.parametrize("method", [(TaskRegistry, "acquire_task"), (MessageDeduplicator, "record_outcome")])
async def test_a_message_that_was_claimed_but_not_started_runs_once(a2a_harness, start_agent, monkeypatch, method):
    is_blocked = block_first_call(monkeypatch, *method)
    travel = await start_agent("travel", lambda context, task: complete_with_text(task, "Done"))
    sending = asyncio.create_task(a2a_harness.send("travel"))
    await is_blocked.wait()
    await travel.restart()
    assert ((await (await sending).result()).text, travel.executor.runs) == ("Done", 1)


@pytest.mark.parametrize("callee_resumes", [True, False])
async def test_a_message_whose_response_was_lost_is_not_paid_twice(
    a2a_harness, start_agent, alice, monkeypatch, callee_resumes
):
    async def has_charge():
        return a2a_harness.charges

    async def book(context, task):
        await task.start_work()
        await may_delegate.wait()
        await a2a_harness.relay("payments")(context, task)

    may_delegate = asyncio.Event()
    booking = await start_agent("booking", book)
    payments = await start_agent("payments", a2a_harness.pay, resume=callee_resumes)
    delegation = await a2a_harness.send("booking")
    is_blocked = block_first_call(monkeypatch, RemoteTask, "apply_snapshot")
    may_delegate.set()
    await is_blocked.wait()
    await booking.stop()
    await alice.approve(await alice.wait_for_next_request())
    await wait_until(has_charge)
    await booking.start()
    with contextlib.nullcontext() if callee_resumes else pytest.raises(hopseal.DelegationFailed):
        await delegation.result()
    assert (payments.executor.runs, list(delegation.receipts)) == (1, a2a_harness.charges)


async def test_a_worker_that_was_mistaken_for_dead_leaves_the_approval_to_its_successor(
    a2a_harness, broker, start_agent, alice, monkeypatch
):
    list_workers = TaskRegistry.list_workers

    async def hide_first_worker(registry):
        worker_ids.append(registry.worker_id)
        return await list_workers(registry) - {worker_ids[0]} | {registry.worker_id}

    worker_ids = []
    monkeypatch.setattr(TaskRegistry, "list_workers", hide_first_worker)
    await start_agent("payments", a2a_harness.pay)
    delegation = await a2a_harness.send("payments")
    (notice,) = await wait_for_notices(delegation)
    successor = RestartableAgent(broker, "payments", a2a_harness.pay)
    await successor.start()
    try:
        await wait_for_run_count(successor, 1)
        await alice.approve(notice.url)
        assert (await delegation.result()).text == "Paid"
    finally:
        await successor.stop()
    assert [receipt.id for receipt in a2a_harness.charges] == [notice.approval_id]


async def test_a_store_that_loses_its_tasks_is_rejected(broker):
    with pytest.raises(ValueError, match="survives a restart"):
        hopseal.a2a.serve(broker.agent("travel"), build_card(), None, resume=True, task_store=InMemoryTaskStore())
