"""Actions, limits, step-up and budgets, through the SDK and examples/pauses.py."""

import pytest

import hopseal
from examples import pauses
from hopseal_trip.payments import PRICE
from tests.support.a2a_harness import build_agent_message, full_mesh_config, wait_for_notices
from tests.support.sample_config import CHARGE, MAY_REQUEST_ALL_TYPES
from tests.support.signing import decode_claims

pytestmark = [full_mesh_config, pytest.mark.broker(agents={"payments": MAY_REQUEST_ALL_TYPES})]


@pytest.mark.parametrize(
    ("message_text", "expected_state", "expected_text"),
    [
        ("cancel", "USER_CONSENT_REQUIRED", "HL-2291 is cancelled"),
        ("taxi", "USER_CONSENT_REQUIRED", "Paid 23.40 EUR"),
        ("mail", "AUTH_REQUIRED", "on its way"),
    ],
)
async def test_each_approval_type_propagates_upstream_and_produces_one_receipt(
    a2a_harness, broker, alice, message_text, expected_state, expected_text
):
    await broker.host("payments", pauses.create_app(broker.agent("payments")))
    await a2a_harness.serve_agent("booking", a2a_harness.relay("payments"))
    delegation = await a2a_harness.send("booking", message_text)
    (notice,) = await wait_for_notices(delegation)
    assert notice.state == expected_state
    await alice.approve(notice.url)
    assert expected_text in (await delegation.result()).text
    assert [receipt.id for receipt in delegation.receipts] == [notice.approval_id]


async def test_a_step_up_satisfies_one_require_call_and_adds_no_scope(a2a_harness, alice):
    async def require_scopes(context, updater):
        caller = hopseal.caller()
        assert await caller.require(CHARGE, ask=True) is None
        receipt = await caller.require(CHARGE, "mail:send", ask=True)
        assert decode_claims(receipt.jwt)["redeemed"]["scope"] == "mail:send"
        assert caller.scopes == {CHARGE}
        with pytest.raises(hopseal.MissingScope):
            await caller.require("mail:send")
        await caller.require("mail:send", ask=True)

    await a2a_harness.serve_agent("payments", require_scopes)
    delegation = await a2a_harness.send("payments")
    await alice.approve(await alice.wait_for_next_request())
    await alice.deny(await alice.wait_for_next_request())
    with pytest.raises(hopseal.NotApproved, match="denied"):
        await delegation.result()


async def test_an_amount_over_the_limit_is_not_redeemed(a2a_harness, alice):
    async def get_excessive_amount():
        return "40.01"

    async def redeem_excessive_amount(context, updater):
        with pytest.raises(hopseal.BrokerError, match="amount is not what was approved"):
            await hopseal.caller().approve(
                hopseal.Payment("40", "EUR", pauses.TAXI, up_to=True), amount=get_excessive_amount
            )
        await updater.complete(build_agent_message(updater, "Rejected"))

    await a2a_harness.serve_agent("payments", redeem_excessive_amount)
    delegation = await a2a_harness.send("payments")
    await alice.approve(await alice.wait_for_next_request())
    assert (await delegation.result()).text == "Rejected"
    assert await a2a_harness.list_approvals() == ["cancelled"]


async def test_a_payment_over_the_budget_raises_at_the_originating_client(a2a_harness):
    await a2a_harness.serve_chain()
    delegation = await a2a_harness.send("travel", budget=hopseal.Budget("400", PRICE.currency))
    with pytest.raises(hopseal.NotApproved) as error_info:
        await delegation.result()
    assert error_info.value.reason == "over_budget"
    assert await a2a_harness.list_approvals() == []
