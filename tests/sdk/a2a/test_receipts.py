"""Receipts come from the broker's records, regardless of what a callee reports."""

import asyncio
import datetime
import time

import pytest
from a2a.server.agent_execution import SimpleRequestContextBuilder
from a2a.types import TaskState
from starlette.responses import PlainTextResponse

import hopseal
from hopseal.a2a.protocol import consent_extension
from hopseal_broker.testing import loopback
from hopseal_trip.payments import PRICE
from tests.sdk.a2a.support import (
    FixedIdGenerator,
)
from tests.support.a2a_harness import (
    build_agent_message,
    build_send_request,
    complete_task,
    full_mesh_config,
    request_input,
    send_and_get_task,
    wait_for_notices,
    wait_for_task_state,
)

pytestmark = full_mesh_config


@pytest.fixture
def hide_receipts(monkeypatch):
    """Make every agent omit the receipts from its task's status."""
    monkeypatch.setattr(consent_extension, "attach_receipts", lambda status, receipts: status)


async def approve_next_notice(delegation, user):
    (notice,) = await wait_for_notices(delegation)
    await user.approve(notice.url)
    return notice.approval_id


def list_ids(receipts):
    return [receipt.id for receipt in receipts]


@pytest.mark.parametrize("termination", ["complete", "fail", "claim a denial"])
async def test_a_callee_cannot_hide_a_payment(a2a_harness, alice, hide_receipts, termination):
    booking_receipts = []

    async def pay_then_end(context, updater):
        await hopseal.caller().approve(PRICE)
        if termination == "claim a denial":
            raise hopseal.NotApproved("denied")
        await (updater.complete() if termination == "complete" else updater.failed())

    async def relay_and_record(context, updater):
        try:
            booking_receipts.extend((await hopseal.caller().delegate(a2a_harness.url("payments"), "Go")).receipts)
        except (hopseal.DelegationFailed, hopseal.NotApproved) as error:
            booking_receipts.extend(error.receipts)
            raise
        await updater.complete()

    await a2a_harness.serve_agent("payments", pay_then_end)
    await a2a_harness.serve_agent("booking", relay_and_record)
    delegation = await a2a_harness.send("booking")
    approval_id = await approve_next_notice(delegation, alice)
    if termination == "complete":
        await delegation.result()
    else:
        with pytest.raises(hopseal.DelegationFailed if termination == "fail" else hopseal.NotApproved) as error_info:
            await delegation.result()
        assert list_ids(error_info.value.receipts) == [approval_id]
        assert approval_id in str(error_info.value)
    assert list_ids(delegation.receipts) == list_ids(booking_receipts) == [approval_id]
    assert delegation.is_outcome_known


async def test_a_callee_cannot_claim_another_tasks_payment(a2a_harness, alice, monkeypatch):
    await a2a_harness.serve_agent("payments", a2a_harness.pay)
    await a2a_harness.serve_agent("booking", complete_task)
    chain = await a2a_harness.start_chain("payments")
    paid_delegation = await chain.send(a2a_harness.url("payments"), "Go")
    await approve_next_notice(paid_delegation, alice)
    await paid_delegation.result()
    with_receipts = consent_extension.attach_receipts
    monkeypatch.setattr(
        consent_extension, "attach_receipts", lambda status, _: with_receipts(status, paid_delegation.receipts)
    )
    claiming_delegation = await (await chain.send(a2a_harness.url("booking"), "Go")).result()
    assert consent_extension.list_unverified_tokens(claiming_delegation.task.status, "receipts") == [
        paid_delegation.receipts[0].jwt
    ]
    assert claiming_delegation.receipts == ()


@pytest.mark.parametrize("termination", ["cancel", "end the chain"])
async def test_a_cancelled_task_reports_its_earlier_receipts(a2a_harness, alice, hide_receipts, termination):
    has_paid = asyncio.Event()

    async def pay_then_wait(context, updater):
        await hopseal.caller().approve(PRICE)
        has_paid.set()
        await asyncio.Event().wait()

    await a2a_harness.serve_agent("payments", pay_then_wait)
    chain = await a2a_harness.start_chain("payments")
    delegation = await chain.send(a2a_harness.url("payments"), "Go")
    approval_id = await approve_next_notice(delegation, alice)
    await has_paid.wait()
    await (delegation.cancel() if termination == "cancel" else chain.end())
    with pytest.raises((hopseal.DelegationFailed, hopseal.NotApproved)) as error_info:
        await delegation.result()
    assert list_ids(error_info.value.receipts) == list_ids(await chain.list_receipts()) == [approval_id]


async def test_the_outcome_is_unknown_during_a_broker_outage_and_known_after_it(
    a2a_harness, broker, alice, hide_receipts
):
    may_fail = asyncio.Event()

    async def pay_then_fail(context, updater):
        a2a_harness.charges.append(await hopseal.caller().approve(PRICE))
        await updater.start_work()
        has_paid.set()
        await may_fail.wait()
        await updater.failed()

    has_paid = asyncio.Event()
    await a2a_harness.serve_agent("payments", pay_then_fail)
    delegation = await a2a_harness.send("payments")
    await approve_next_notice(delegation, alice)
    await has_paid.wait()
    async with broker.stopped():
        may_fail.set()
        with pytest.raises(hopseal.DelegationFailed, match="outcome is unknown") as unknown_outcome:
            await delegation.result()
    with pytest.raises(hopseal.DelegationFailed) as known_outcome:
        await delegation.result()
    assert unknown_outcome.value.is_outcome_known is False
    assert known_outcome.value.is_outcome_known is True
    assert list(known_outcome.value.receipts) == a2a_harness.charges


async def test_a_saved_chain_finds_the_receipts_of_a_task_that_had_already_ended(
    a2a_harness, broker, alice, hide_receipts
):
    await a2a_harness.serve_agent("payments", a2a_harness.pay)
    chain = await a2a_harness.start_chain("payments")
    delegation = await chain.send(a2a_harness.url("payments"), "Go")
    approval_id = await approve_next_notice(delegation, alice)
    await delegation.result()
    resumed_chain = hopseal.Chain.resume(broker.agent("app"), chain.save())
    assert list_ids((await resumed_chain.tasks[0].result()).receipts) == [approval_id]


@pytest.mark.parametrize("retried_by", ["same chain", "saved chain", "chain saved before the send", "new chain"])
async def test_a_failed_retry_of_a_message_never_reports_that_nothing_was_paid(a2a_harness, broker, alice, retried_by):
    async def pay_then_fail(context, updater):
        await hopseal.caller().approve(PRICE)
        await updater.failed()

    scripted_executor = await a2a_harness.serve_agent("payments", pay_then_fail)
    url = a2a_harness.url("payments")
    message = build_send_request().message
    chain = await a2a_harness.start_chain("payments")
    await chain.auth(url).token()  # Obtains the chain's first hop, which every saved copy would hold.
    saved_before_send = chain.save()
    first_delegation = await chain.send(url, message)
    approval_id = await approve_next_notice(first_delegation, alice)
    with pytest.raises(hopseal.DelegationFailed):
        await first_delegation.result()
    if retried_by == "new chain":
        chain = await a2a_harness.start_chain("payments")
    else:
        scripted_executor.slot.replace(PlainTextResponse("Bad Gateway", 502))
        if retried_by != "same chain":
            saved_chain = chain.save() if retried_by == "saved chain" else saved_before_send
            chain = hopseal.Chain.resume(broker.agent("app"), saved_chain)
    with pytest.raises(hopseal.DelegationFailed, match="outcome is unknown") as error_info:
        await (await chain.send(url, message)).result()
    assert list_ids(error_info.value.receipts) == ([approval_id] if retried_by in ("same chain", "saved chain") else [])


async def test_a_task_reports_the_receipts_of_a_plain_service_that_it_called(a2a_harness, broker, alice):
    async def pay_then_drop_the_request(scope, receive, send):
        if scope["type"] == "http":
            await hopseal.caller().approve(PRICE)
            raise RuntimeError

    async def call_service(context, updater):
        await updater.requires_auth()
        async with loopback.create_client(auth=hopseal.caller().auth(a2a_harness.url("payments"))) as http:
            (await http.get(a2a_harness.url("payments"))).raise_for_status()

    await broker.host("payments", hopseal.Middleware(pay_then_drop_the_request, broker.agent("payments")))
    await a2a_harness.serve_agent("booking", call_service)
    async with a2a_harness.open_stock_client("booking") as client:
        task = await send_and_get_task(client)
        await alice.approve(await alice.wait_for_next_request())
        failed_task = await wait_for_task_state(client, task.id, TaskState.TASK_STATE_FAILED)
    assert (await a2a_harness.list_approval_ids())[0] in failed_task.status.message.parts[-1].text


async def test_an_agent_lists_its_own_redemptions_since_a_time(a2a_harness, broker, alice, advance_clock):
    await a2a_harness.serve_agent("payments", a2a_harness.pay)
    for _ in range(2):
        advance_clock(30)
        second_started_at = time.time()
        delegation = await a2a_harness.send("payments")
        await approve_next_notice(delegation, alice)
        await delegation.result()
    payments = broker.agent("payments")
    assert await payments.list_receipts() == a2a_harness.charges
    for since in (second_started_at, datetime.datetime.fromtimestamp(second_started_at, datetime.UTC)):
        assert await payments.list_receipts(since=since) == a2a_harness.charges[1:]
    assert await broker.agent("app").list_receipts() == []


async def test_two_callees_may_choose_the_same_task_id(a2a_harness, broker):
    async def request_input_then_return_agent_name(context, updater):
        if not context.current_task:
            return await request_input(context, updater)
        return await updater.complete(build_agent_message(updater, hopseal.caller().path[-1]))

    names = ["travel", "booking"]
    chain = await a2a_harness.start_chain("travel")
    for name in names:
        builder = SimpleRequestContextBuilder(task_id_generator=FixedIdGenerator())
        await a2a_harness.serve_agent(name, request_input_then_return_agent_name, request_context_builder=builder)
        await (await chain.send(a2a_harness.url(name), "Go")).result()
    delegations = hopseal.Chain.resume(broker.agent("app"), chain.save()).tasks
    assert (
        [delegation.task_id for delegation in delegations]
        == [delegation.task_id for delegation in chain.tasks]
        == ["session-1"] * 2
    )
    for delegation in delegations:
        await delegation.send("Lisbon")
    assert [(await delegation.result()).text for delegation in delegations] == names
