"""An explicit `key` names one approval for each chain and asker."""

import asyncio

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import hopseal
from hopseal.http.responses import get_tls_context
from hopseal_trip.payments import HOTEL
from tests.sdk.client.approval_support import get_outcome
from tests.support.a2a_harness import full_mesh_config

pytestmark = full_mesh_config
PAYMENT = hopseal.Payment("10.00", "EUR", payee=HOTEL, description="Room")
REWORDED = hopseal.Payment("10.00", "EUR", payee=HOTEL, description="Double room")
OTHER_AMOUNT = hopseal.Payment("12.00", "EUR", payee=HOTEL, description="Room")
UP_TO = hopseal.Payment("10.00", "EUR", payee=HOTEL, description="Room", up_to=True)


class PaymentsAgent:
    """Runs each `approve` call in a separate A2A task or plain request of one chain."""

    def __init__(self, url, chain):
        self._url, self._chain, self._calls = url, chain, []

    async def run_call(self, index):
        details, key, outcome = self._calls[index]

        async def get_amount():
            return "8.00"

        amount = get_amount if details.up_to else None
        outcome.set_result(await get_outcome(hopseal.caller().approve(details, key=key, amount=amount)))

    async def approve(self, details, key="order-1"):
        outcome = asyncio.get_running_loop().create_future()
        self._calls.append((details, key, outcome))
        await self.send_call(len(self._calls) - 1)
        return await outcome

    async def send_call(self, index):
        await (await self._chain.send(self._url, str(index))).result()


class PaymentsService(PaymentsAgent):
    async def send_call(self, index):
        async with httpx.AsyncClient(verify=get_tls_context(), auth=self._chain.auth(self._url), timeout=30) as client:
            (await client.post(f"{self._url}/calls/{index}")).raise_for_status()


@pytest.fixture(params=["serve", "plain service"])
async def payments(request, a2a_harness, broker):
    async def execute(context, task):
        await payments.run_call(int(context.get_user_input()))
        await task.complete()

    async def handle_request(http_request):
        await payments.run_call(http_request.path_params["index"])
        return JSONResponse({})

    if request.param == "serve":
        await a2a_harness.serve_agent("payments", execute)
    else:
        app = Starlette(routes=[Route("/calls/{index:int}", handle_request, methods=["POST"])])
        await broker.host("payments", hopseal.Middleware(app, broker.agent("payments")))
    payments_class = PaymentsAgent if request.param == "serve" else PaymentsService
    payments = payments_class(a2a_harness.url("payments"), await a2a_harness.start_chain("payments"))
    return payments


async def approve_next_request(user, call):
    task = asyncio.ensure_future(call)
    await user.approve(await user.wait_for_next_request())
    return await task


def assert_key_reused(outcome):
    assert isinstance(outcome, hopseal.BrokerError), outcome
    assert outcome.answer["reason"] == "request_key_reused"


async def test_same_key_and_payment_in_another_task_is_already_redeemed(a2a_harness, alice, payments):
    receipt = await approve_next_request(alice, payments.approve(PAYMENT))
    for details in (PAYMENT, REWORDED):
        outcome = await payments.approve(details)
        assert (type(outcome), outcome.receipt) == (hopseal.AlreadyRedeemed, receipt)
    assert await a2a_harness.list_approvals() == ["redeemed"]
    assert (await approve_next_request(alice, payments.approve(PAYMENT, "order-2"))).id != receipt.id


async def test_same_key_with_other_details_is_rejected_while_open_or_redeemed(a2a_harness, alice, payments):
    first = asyncio.create_task(payments.approve(PAYMENT))
    url = await alice.wait_for_next_request()
    for details in (OTHER_AMOUNT, UP_TO):
        assert_key_reused(await payments.approve(details))
    await alice.approve(url)
    assert (await first).amount == "10.00"
    for details in (OTHER_AMOUNT, UP_TO):
        assert_key_reused(await payments.approve(details))
    assert await a2a_harness.list_approvals() == ["redeemed"]


async def test_denial_blocks_a_reworded_payment_but_not_other_details(a2a_harness, alice, payments):
    first = asyncio.create_task(payments.approve(PAYMENT))
    await alice.deny(await alice.wait_for_next_request())
    assert (await first).reason == (await payments.approve(REWORDED)).reason == "denied"
    assert (await approve_next_request(alice, payments.approve(OTHER_AMOUNT))).amount == "12.00"
    assert isinstance(await payments.approve(OTHER_AMOUNT), hopseal.AlreadyRedeemed)
    assert await a2a_harness.list_approvals() == ["denied", "redeemed"]


@pytest.mark.broker(approval_seconds=30)
@pytest.mark.parametrize("closed_state", ["cancelled", "expired"])
@pytest.mark.parametrize(("key", "details"), [(None, REWORDED), ("order-1", REWORDED), ("order-1", OTHER_AMOUNT)])
async def test_closed_approval_releases_its_key(
    a2a_harness, alice, advance_clock, monkeypatch, closed_state, key, details
):
    monkeypatch.setattr("hopseal.client.decision_polling.LONG_POLL_SECONDS", 1)
    first_closed = asyncio.Event()

    async def execute(context, task):
        first = asyncio.create_task(hopseal.caller().approve(PAYMENT, key=key))
        await alice.wait_for_next_request()
        if closed_state == "cancelled":
            first.cancel()
        else:
            advance_clock(31)
        await asyncio.gather(first, return_exceptions=True)
        first_closed.set()
        await hopseal.caller().approve(details, key=key)
        await task.complete()

    await a2a_harness.serve_agent("payments", execute)
    task = await a2a_harness.send("payments")
    await first_closed.wait()
    (receipt,) = (await approve_next_request(alice, task.result())).receipts
    assert receipt.details == details
    assert await a2a_harness.list_approvals() == [closed_state, "redeemed"]


@pytest.mark.parametrize("key", [None, "order-1"])
async def test_concurrent_calls_for_one_payment_share_one_approval(a2a_harness, alice, key):
    outcomes = []

    async def execute(context, task):
        calls = [hopseal.caller().approve(details, key=key) for details in (PAYMENT, REWORDED, PAYMENT)]
        outcomes.extend(await asyncio.gather(*map(get_outcome, calls)))
        await task.complete()

    await a2a_harness.serve_agent("payments", execute)
    (receipt,) = (await approve_next_request(alice, (await a2a_harness.send("payments")).result())).receipts
    outcomes.remove(receipt)
    assert [(type(error), error.receipt) for error in outcomes] == [(hopseal.AlreadyRedeemed, receipt)] * 2
    assert await a2a_harness.list_approvals() == ["redeemed"]
