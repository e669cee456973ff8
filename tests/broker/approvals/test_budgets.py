"""The sum of a chain's approvals never exceeds its budget."""

import asyncio
import json
from collections import Counter

import pytest

from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.processes import run_replica
from tests.support.sample_config import CHARGE, PAYMENT
from tests.support.signing import decode_claims

pytestmark = pytest.mark.both_databases

BUDGET = {"type": "budget", "amount": "500.00", "currency": "EUR"}
WITH_BUDGET = {"authorization_details": json.dumps([BUDGET])}


def build_payment(amount, **fields):
    return PAYMENT | {"amount": amount, **fields}


async def assert_remaining_budget(oauth, chain, amount):
    assert_oauth_error(
        await oauth.request_approval(chain["payments"], build_payment("500.01")),
        "invalid_authorization_details",
        f"has {amount} EUR left",
    )


async def test_budget_is_accepted_only_when_a_chain_starts(oauth, alice):
    by_consent = assert_success(await oauth.exchange_code(await alice.allow(oauth.build_authorize_url(**WITH_BUDGET))))
    by_token = assert_success(await oauth.start(**WITH_BUDGET))
    assert by_consent["authorization_details"] == by_token["authorization_details"] == [BUDGET]
    for response in (
        await oauth.exchange("travel", by_token["access_token"], "booking", **WITH_BUDGET),
        await oauth.refresh("app", by_token["refresh_token"], "travel", **WITH_BUDGET),
    ):
        assert_oauth_error(response, "invalid_authorization_details", "Set a budget when the chain is requested")
    assert_oauth_error(
        await oauth.start(authorization_details=json.dumps([PAYMENT])), "invalid_authorization_details", "budget"
    )


async def test_request_reserves_budget_and_terminal_states_release_it(oauth, alice, advance_clock):
    chain = await oauth.create_chain(**WITH_BUDGET)
    assert_oauth_error(
        await oauth.request_approval(chain["payments"], build_payment("1", currency="USD")),
        "invalid_authorization_details",
        "in EUR",
    )
    denied = await oauth.create_approval(build_payment("100"), chain=chain)
    cancelled = await oauth.create_approval(build_payment("150"), chain=chain)
    await oauth.create_approval(build_payment("250"), chain=chain, requested_expiry="30")
    await assert_remaining_budget(oauth, chain, "0.00")
    await alice.deny(denied["url"])
    await assert_remaining_budget(oauth, chain, "100.00")
    assert_success(await oauth.revoke("payments", cancelled["auth_req_id"]))
    await assert_remaining_budget(oauth, chain, "250.00")
    advance_clock(31)
    await assert_remaining_budget(oauth, chain, "500.00")

    token = await oauth.get_approval_token(alice, build_payment("400", up_to=True), chain=chain)
    await assert_remaining_budget(oauth, chain, "100.00")
    assert_success(await oauth.redeem(token, build_payment("120.50")))
    assert_oauth_error(
        await oauth.redeem(token, build_payment("400")), "invalid_authorization_details", "redeemed another amount"
    )
    await assert_remaining_budget(oauth, chain, "379.50")
    assert await alice.inbox() == []


async def test_a_clock_that_is_behind_cannot_redeem_what_was_released(oauth, alice, advance_clock):
    chain = await oauth.create_chain(**WITH_BUDGET)
    token = await oauth.get_approval_token(alice, chain=chain, requested_expiry="30")
    advance_clock(31)
    await oauth.create_approval(build_payment("500"), chain=chain)
    advance_clock(-5)
    assert_oauth_error(await oauth.redeem(token), "invalid_grant", "expired")


@pytest.mark.broker(
    max_pending=40, max_asks_per_hour=40, agents={"travel": {"may_call": {"booking": [CHARGE], "mallory": [CHARGE]}}}
)
async def test_concurrent_requests_at_two_replicas_stay_within_the_budget(oauth, broker):
    first_hop = assert_success(await oauth.start(**WITH_BUDGET))["access_token"]
    hops = []
    for intermediary in ["booking", "mallory"] * 20:
        fork = assert_success(await oauth.exchange("travel", first_hop, intermediary))["access_token"]
        hops.append(assert_success(await oauth.exchange(intermediary, fork, "payments"))["access_token"])
    async with run_replica(broker.config_file) as first_replica, run_replica(broker.config_file) as second_replica:
        requests = [
            oauth.request_approval(hop, build_payment("70"), at=(first_replica, second_replica)[index % 4 // 2].at)
            for index, hop in enumerate(hops)
        ]
        bodies = [response.json() for response in await asyncio.gather(*requests)]
    assert Counter(body.get("reason") for body in bodies) == {None: 7, "over_budget": 33}
    assert len({decode_claims(body["notice"])["approval_id"] for body in bodies if "notice" in body}) == 7
