"""Agents with default settings, as real processes that are killed, restarted and run with several workers."""

import asyncio
import contextlib

import pytest
from a2a.types import GetTaskRequest, TaskState
from a2a.utils.errors import InvalidParamsError

import hopseal
from hopseal.a2a.client import task_watcher
from hopseal.a2a.protocol import consent_extension
from hopseal.a2a.server.cluster import task_resumer
from hopseal.wire.dpop import make_proof
from hopseal.wire.jose import parse_unverified_claims
from hopseal_broker.testing import LocalBroker
from hopseal_broker.testing.person import PageRequestRejected
from tests.support.a2a_harness import (
    build_send_request,
    full_mesh_config,
    send_and_get_last_event,
    send_and_get_task,
    wait_for_notices,
    wait_for_task_state,
)
from tests.support.agent_processes import AgentProcesses, process_settings, request_on_new_connection  # noqa: F401
from tests.support.polling import wait_until

pytestmark = full_mesh_config

AGENTS = ("travel", "booking", "payments")


@pytest.fixture
async def broker(tmp_path, process_settings):  # noqa: F811
    async with LocalBroker(tmp_path, **process_settings) as broker:
        yield broker


@pytest.fixture
async def processes(broker, tmp_path):
    async with contextlib.aclosing(AgentProcesses(broker, tmp_path)) as processes:
        yield processes


async def wait_for_effects(processes, count):
    async def has_effects():
        return len(processes.list_effects()) == count

    await wait_until(has_effects)


async def capture_failure(delegation):
    with pytest.raises(hopseal.DelegationFailed) as error_info:
        await delegation.result()
    assert error_info.value.is_outcome_known
    assert error_info.value.receipts == delegation.receipts
    return error_info.value


@pytest.mark.parametrize("has_database", [False, True], ids=["state file", "database"])
async def test_a_payment_approved_after_a_middle_agent_was_killed_is_reported_with_its_receipt(
    a2a_harness, processes, alice, has_database
):
    await processes.start(*AGENTS, has_database=has_database)
    for charge_count, killed_agent in enumerate(("booking", "travel"), 1):
        delegation = await a2a_harness.send("travel", "pay")
        (notice,) = await wait_for_notices(delegation)
        await processes.kill(killed_agent)
        await alice.approve(notice.url)
        await wait_for_effects(processes, charge_count)
        await processes.start(killed_agent, has_database=has_database)
        error = await capture_failure(delegation)
        assert [receipt.id for receipt in error.receipts] == processes.list_effects()[-1:] == [notice.approval_id]


async def test_an_agent_that_is_killed_in_a_pause_and_restarted_cancels_the_approval(a2a_harness, processes, alice):
    await processes.start(*AGENTS)
    for killed_agent in AGENTS:
        delegation = await a2a_harness.send("travel", "pay")
        (notice,) = await wait_for_notices(delegation)
        await processes.kill(killed_agent)
        await processes.start(killed_agent)
        assert (await capture_failure(delegation)).receipts == ()
        with pytest.raises(PageRequestRejected, match="already cancelled"):
            await alice.approve(notice.url)
    assert processes.list_effects() == []


async def test_a_crash_after_the_charge_is_reported_with_the_receipt(a2a_harness, processes, alice, monkeypatch):
    """The receipt reaches a caller that times out before the restart, and is in the stored task afterwards."""
    monkeypatch.setattr(task_watcher, "CALLEE_OUTAGE_SECONDS", 0.2)
    await processes.start("payments")
    delegation = await a2a_harness.send("payments", "pay and crash")
    await alice.approve((await wait_for_notices(delegation))[0].url)
    await processes.wait_for_exit("payments")
    assert [receipt.id for receipt in (await capture_failure(delegation)).receipts] == processes.list_effects()

    await processes.start("payments")
    async with a2a_harness.open_stock_client("payments") as client:
        failed_task = await wait_for_task_state(client, delegation.task_id, TaskState.TASK_STATE_FAILED)
    receipt_jwts = consent_extension.list_unverified_tokens(failed_task.status, "receipts")
    assert [parse_unverified_claims(jwt)["jti"] for jwt in receipt_jwts] == processes.list_effects()


async def test_a_restarted_middle_agent_reports_a_payment_made_during_its_outage(a2a_harness, processes, alice):
    await processes.start("booking", "payments")
    async with a2a_harness.open_stock_client("booking") as client:
        task = await send_and_get_task(client, "pay")
        await processes.kill("booking")
        await alice.approve(await alice.wait_for_next_request())
        await wait_for_effects(processes, 1)
        await processes.start("booking")
        failed_task = await wait_for_task_state(client, task.id, TaskState.TASK_STATE_FAILED)
    assert processes.list_effects()[0] in failed_task.status.message.parts[-1].text


async def test_message_ids_contexts_and_waiting_tasks_survive_a_restart(a2a_harness, processes, alice):
    await processes.start("payments")
    chain = await a2a_harness.start_chain("payments")
    url = a2a_harness.url("payments")
    payment = build_send_request("pay").message
    action = build_send_request("send the email", context_id="trip").message
    payment_delegation = await chain.send(url, payment)
    await alice.approve((await wait_for_notices(payment_delegation))[0].url)
    await payment_delegation.result()
    action_delegation = await (await chain.send(url, action)).result()
    waiting_delegation = await (await chain.send(url, "ask")).result()
    effects = processes.list_effects()
    await processes.kill("payments")
    await processes.start("payments")

    for message, first in ((payment, payment_delegation), (action, action_delegation)):
        repeated_delegation = await (await chain.send(url, message)).result()
        assert repeated_delegation.task_id == first.task_id
        assert repeated_delegation.text == first.text
        assert repeated_delegation.receipts == first.receipts
    assert processes.list_effects() == effects
    assert await a2a_harness.list_approvals() == ["redeemed"]
    async with a2a_harness.open_stock_client("payments", user="bob") as bob:
        with pytest.raises(InvalidParamsError, match="not available to you"):
            await send_and_get_task(bob, context_id="trip")
    await waiting_delegation.send("Lisbon")
    assert (await waiting_delegation.result()).text == "Lisbon"


@pytest.mark.parametrize("factory", ["create_agent_app", "create_service_app"])
async def test_two_workers_accept_a_proof_once(a2a_harness, broker, processes, factory):
    await processes.start("payments", factory=factory, workers=2)
    url = f"{a2a_harness.url('payments')}/tasks"
    token = await (await a2a_harness.start_chain("payments")).auth(a2a_harness.url("payments")).token()
    multi_worker_round_count = 0
    async with asyncio.timeout(60):
        while multi_worker_round_count < 3:
            proof = make_proof(broker.keys["app"], "GET", url, token=token)
            headers = {"Authorization": f"DPoP {token}", "DPoP": proof, "A2A-Version": "1.0"}
            responses = await asyncio.gather(
                *(request_on_new_connection("GET", url, headers=headers) for _ in range(8))
            )
            assert sorted(response.status_code for response in responses) == [200] + [401] * 7
            assert sum("used before" in response.text for response in responses) == 7
            multi_worker_round_count += len({response.headers["process-id"] for response in responses}) > 1


async def test_two_workers_run_a_message_once_and_both_find_every_task(a2a_harness, processes):
    await processes.start("payments", workers=2)
    messages = [build_send_request(f"order {index}") for index in range(40)]
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(a2a_harness.open_stock_client("payments")) for _ in range(2)]
        first, second = await asyncio.gather(
            *(asyncio.gather(*(send_and_get_last_event(client, message) for message in messages)) for client in clients)
        )
        assert [event.task.id for event in first] == [event.task.id for event in second]
        tasks = await asyncio.gather(*(clients[1].get_task(GetTaskRequest(id=event.task.id)) for event in first))
    assert {task.status.state for task in tasks} == {TaskState.TASK_STATE_COMPLETED}
    assert sorted(processes.list_effects()) == sorted(f"order {index}" for index in range(40))


async def test_a_crash_after_the_redemption_resumes_with_the_same_receipt_until_it_keeps_crashing(
    a2a_harness, processes, alice
):
    async def pay(command):
        delegation = await a2a_harness.send("payments", command)
        await alice.approve((await wait_for_notices(delegation))[0].url)
        await processes.wait_for_exit("payments")
        return delegation

    await processes.start("payments", factory="create_resumable_agent_app")
    delegation = await pay("pay and crash once")
    await processes.start("payments", factory="create_resumable_agent_app")
    assert processes.list_effects() == [(await delegation.result()).text] * 2

    delegation = await pay("pay and crash")
    for _ in range(task_resumer.MAX_RESUME_COUNT):
        with contextlib.suppress(AssertionError):  # It may crash before it serves a request.
            await processes.start("payments", factory="create_resumable_agent_app")
        await processes.wait_for_exit("payments")
    await processes.start("payments", factory="create_resumable_agent_app")
    error = await capture_failure(delegation)
    assert "each of the 5 times that it resumed" in str(error)
    assert processes.list_effects()[2:] == [error.receipts[0].id] * 6
