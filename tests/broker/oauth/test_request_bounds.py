"""Limits on approval requests are counted for each path, and what a request stores is bounded."""

import pytest

from hopseal_broker.store.approvals import requests
from tests.broker.oauth.test_config_changes import restart_with_config
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.sample_config import CHARGE, PAYMENT
from tests.support.signing import decode_claims


@pytest.mark.both_databases
@pytest.mark.broker(
    max_pending=2, max_asks_per_hour=3, agents={"travel": {"may_call": {"booking": [CHARGE], "payments": [CHARGE]}}}
)
async def test_approval_limits_are_counted_per_path(oauth):
    chain = await oauth.create_chain()
    direct_hop = assert_success(await oauth.exchange("travel", chain["travel"], "payments"))["access_token"]
    pending = [await oauth.create_approval(chain=chain) for _ in range(2)]
    assert_oauth_error(await oauth.request_approval(chain["payments"]), "slow_down", "2 approvals pending", 429)
    assert_success(await oauth.request_approval(direct_hop))
    for request in pending:
        assert_success(await oauth.revoke("payments", request["auth_req_id"]))
    await oauth.create_approval(chain=chain)
    assert_oauth_error(await oauth.request_approval(chain["payments"]), "slow_down", "3 times", 429)
    assert_success(await oauth.request_approval(direct_hop))


@pytest.mark.both_databases
@pytest.mark.parametrize(
    ("limit", "expected_message"), [("max_pending", "pending"), ("max_asks_per_hour", "last hour")]
)
async def test_request_succeeds_at_retry_after_and_not_before(broker, oauth, advance_clock, limit, expected_message):
    async def request_approval():
        return await oauth.request_approval(
            assert_success(await oauth.refresh("app", lease, "payments"))["access_token"]
        )

    await restart_with_config(broker, {limit: 2, "chain_seconds": 7200, "agents.app.may_call.payments": [CHARGE]})
    lease = assert_success(await oauth.start())["refresh_token"]
    for _ in range(2):
        assert_success(await request_approval())
        advance_clock(100)
    response = await request_approval()
    assert_oauth_error(response, "slow_down", expected_message, 429)
    advance_clock(int(response.headers["Retry-After"]) - 30)
    assert_oauth_error(await request_approval(), "slow_down", expected_message, 429)
    advance_clock(30)
    assert_success(await request_approval())


async def test_request_key_is_repeated_from_a_bounded_number_of_tokens(broker, oauth, monkeypatch):
    async def repeat_with_new_hop():
        hop = assert_success(await oauth.exchange("booking", chain["booking"], "payments"))["access_token"]
        return await oauth.request_approval(hop, request_key="order-1")

    monkeypatch.setattr(requests, "MAX_LINEAGE_LENGTH", 7)
    chain = await oauth.create_chain()
    first = await oauth.create_approval(chain=chain, request_key="order-1")
    for _ in range(2):
        assert_success(await repeat_with_new_hop())
    assert_oauth_error(await repeat_with_new_hop(), "invalid_request", "more than 7 tokens")
    await oauth.create_approval(chain=chain, request_key="order-1")
    assert_success(await oauth.revoke("payments", first["auth_req_id"]))
    assert assert_success(await repeat_with_new_hop())["approval_state"] == "cancelled"
    stored = await broker.broker.store.read(requests.get_approval, decode_claims(first["notice"])["approval_id"])
    assert len(stored.lineage.split()) == 7


@pytest.mark.both_databases
@pytest.mark.broker(max_pending=10)
async def test_account_page_sums_the_largest_amounts_exactly(oauth, alice):
    chain = await oauth.create_chain()
    for _ in range(10):
        await oauth.create_approval(PAYMENT | {"amount": "99999999999999.9999", "currency": "CLF"}, chain=chain)
    response = await alice.http.get("/account")
    assert response.status_code == 200
    assert "999999999999999.9990" in response.text.replace(",", "")
