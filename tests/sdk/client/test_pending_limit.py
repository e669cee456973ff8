"""Requests past `max_pending` wait for a free slot."""

import asyncio

import pytest

import hopseal
from hopseal.client.approval_request import SLOT_TIMEOUT_SECONDS, ApprovalProgress, ApprovalRequest
from hopseal_trip.payments import PRICE
from tests.sdk.client.approval_support import create_token_source, intercept_broker_requests
from tests.support.a2a_harness import full_mesh_config
from tests.support.oauth_client import assert_success

DAY = 86400
pytestmark = full_mesh_config
one_slot = pytest.mark.broker(max_pending=1, chain_seconds=DAY, approval_seconds=DAY)


@pytest.fixture
def rejected_keys(monkeypatch):
    """A queue of the `request_key` of each request that got too_many_pending."""
    monkeypatch.setattr("hopseal.client.approval_request.SLOT_POLL_SECONDS", 0.02)
    keys = asyncio.Queue()

    async def record_rejection(path, form, send):
        response = await send()
        if response.json().get("reason") == "too_many_pending":
            keys.put_nowait(form["request_key"])
        return response

    intercept_broker_requests(monkeypatch, record_rejection)
    return keys


async def start_waiting(broker, token, key, rejected_keys):
    async def discard_notices(notices):
        pass

    token_source = create_token_source(broker, "payments", token)
    await token_source.ensure_lease()
    task = asyncio.create_task(
        ApprovalRequest(token_source, ApprovalProgress(key, PRICE.to_wire())).wait_for_receipt(discard_notices)
    )
    while await rejected_keys.get() != f"{key}.0":
        pass
    return task


async def test_fifty_concurrent_delegations_are_approved_one_by_one(a2a_harness, alice):
    async def delegate_all(context, task):
        await asyncio.gather(*(hopseal.caller().delegate(a2a_harness.url("payments"), "Pay") for _ in range(50)))
        await task.complete()

    await a2a_harness.serve_agent("booking", delegate_all)
    await a2a_harness.serve_agent("payments", a2a_harness.pay)
    task = await a2a_harness.send("booking")
    for _ in range(50):
        await alice.approve(await alice.wait_for_next_request())
    assert len((await task.result()).receipts) == len(a2a_harness.charges) == 50
    assert await a2a_harness.list_approvals() == ["redeemed"] * 50


@one_slot
async def test_only_the_first_waiter_polls_and_any_can_be_cancelled(a2a_harness, oauth, broker, alice, rejected_keys):
    chain = await oauth.create_chain()
    blocking_approval = await oauth.create_approval(chain=chain)
    first, second, third = [await start_waiting(broker, chain["payments"], key, rejected_keys) for key in "abc"]
    assert {await rejected_keys.get() for _ in range(5)} == {"a.0"}
    for waiter in (second, first):
        waiter.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiter
    assert_success(await oauth.revoke("payments", blocking_approval["auth_req_id"]))
    await alice.approve(await alice.wait_for_next_request())
    assert (await third).amount == PRICE.amount
    assert await a2a_harness.list_approvals() == ["cancelled", "redeemed"]


@one_slot
async def test_wait_for_a_slot_times_out(a2a_harness, oauth, broker, advance_clock, rejected_keys):
    chain = await oauth.create_chain()
    await oauth.create_approval(chain=chain)
    waiters = [await start_waiting(broker, chain["payments"], key, rejected_keys) for key in "ab"]
    await rejected_keys.get()
    advance_clock(SLOT_TIMEOUT_SECONDS + 1)
    errors = await asyncio.gather(*waiters, return_exceptions=True)
    assert [(type(error), error.reason) for error in errors] == [(hopseal.NotApproved, "too_many_pending")] * 2
    assert await a2a_harness.list_approvals() == ["pending"]
