"""Pauses that outlast a lease, and broker outages during a pause."""

import asyncio

import httpx
import pytest

import hopseal
from hopseal.client.broker_client import RETRY_DELAYS, BrokerClient
from hopseal.client.dpop_auth import HopAuth
from hopseal_trip.payments import HOTEL
from tests.sdk.client.approval_support import create_token_source, intercept_broker_requests, start_approval
from tests.support.a2a_harness import build_agent_message, full_mesh_config, wait_for_notices
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.polling import wait_until
from tests.support.processes import run_broker_command
from tests.support.signing import decode_claims

HOUR, DAY = 3600, 86400
pytestmark = [
    full_mesh_config,
    pytest.mark.broker(chain_seconds=DAY, approval_seconds=DAY),
]


@pytest.fixture(autouse=True)
def shorten_retry_delays(monkeypatch):
    monkeypatch.setattr("hopseal.client.approval_request.RETRY_SECONDS", 0.02)
    monkeypatch.setattr("hopseal.client.token_source.OUTAGE_RETRY_SECONDS", 0.02)


async def wait_for_new_lease(token_source, previous):
    async def has_new_lease():
        return token_source.lease != previous

    await wait_until(has_new_lease)


@pytest.mark.parametrize("elapsed", [62 * 60, 20 * HOUR], ids=["62 minutes", "20 hours"])
@pytest.mark.parametrize("variant", ["exact", "up_to", "broker restart"])
async def test_late_decision_is_paid_once(a2a_harness, broker, alice, advance_clock, elapsed, variant):
    async def get_amount():
        return "80.00"

    async def pay_up_to(context, task):
        payment = hopseal.Payment("100.00", "EUR", payee=HOTEL, up_to=True)
        a2a_harness.charges.append(await hopseal.caller().approve(payment, amount=get_amount))
        await task.complete(build_agent_message(task, "Paid"))

    await a2a_harness.serve_chain(pay_up_to if variant == "up_to" else None)
    task = await a2a_harness.send("travel")
    (notice,) = await wait_for_notices(task)
    if variant == "broker restart":
        async with broker.stopped():
            advance_clock(elapsed)
    else:
        advance_clock(elapsed)
    await alice.sign_in()
    await alice.approve(notice.url)
    assert ((await task.result()).text, list(task.receipts)) == ("Paid", a2a_harness.charges)
    assert (len(a2a_harness.charges), await a2a_harness.list_approvals()) == (1, ["redeemed"])


async def test_outage_that_outlasts_every_hop_is_paid_once(a2a_harness, broker, alice, advance_clock):
    await a2a_harness.serve_chain()
    task = await a2a_harness.send("travel")
    (notice,) = await wait_for_notices(task)
    async with broker.stopped():
        advance_clock(136)
    await alice.approve(notice.url)
    assert ((await task.result()).text, len(a2a_harness.charges)) == ("Paid", 1)


@pytest.mark.broker(approval_seconds=60)
async def test_expiry_during_an_outage_is_not_approved(oauth, broker, advance_clock):
    approval, _ = await start_approval(broker, (await oauth.create_chain())["payments"])
    async with broker.stopped():
        advance_clock(61)
        with pytest.raises(hopseal.NotApproved) as error:
            await approval
    assert error.value.reason == "expired"


@pytest.mark.broker(chain_seconds=60)
async def test_outage_that_outlasts_the_chain_is_not_approved(oauth, broker, advance_clock, monkeypatch):
    async def drop_poll(path, form, send):
        if "auth_req_id" in form:
            asyncio.get_running_loop().call_soon(advance_clock, 61)
            raise httpx.ReadError("connection lost")
        return await send()

    intercept_broker_requests(monkeypatch, drop_poll)
    approval, _ = await start_approval(broker, (await oauth.create_chain())["payments"])
    with pytest.raises(hopseal.NotApproved) as error:
        await approval
    assert error.value.reason == "expired"


@pytest.mark.broker(approval_seconds=60)
async def test_unconfirmed_redemption_reports_an_unknown_outcome(
    a2a_harness, oauth, broker, alice, advance_clock, monkeypatch
):
    is_unreachable = False

    async def disconnect_after_redemption(path, form, send):
        nonlocal is_unreachable
        if not is_unreachable:
            response = await send()
            if path != "/redeem":
                return response
            is_unreachable = True
            advance_clock(61)
        raise httpx.ReadError("connection lost")

    intercept_broker_requests(monkeypatch, disconnect_after_redemption)
    approval, notice = await start_approval(broker, (await oauth.create_chain())["payments"])
    await alice.approve(notice.url)
    with pytest.raises(hopseal.BrokerUnavailable, match="outcome is unknown"):
        await approval
    assert await a2a_harness.list_approvals() == ["redeemed"]


async def test_lost_redemption_response_is_recovered_after_a_revocation(oauth, broker, alice, monkeypatch):
    chain, redemption_count = await oauth.create_chain(), 0

    async def drop_responses(path, form, send):
        nonlocal redemption_count
        response = await send()
        redemption_count += path == "/redeem"
        if path == "/redeem" and redemption_count <= 1 + len(RETRY_DELAYS):
            assert_success(await oauth.revoke("app", chain["lease"]))
            raise httpx.ReadError("connection lost")
        return response

    intercept_broker_requests(monkeypatch, drop_responses)
    approval, notice = await start_approval(broker, chain["payments"])
    await alice.approve(notice.url)
    assert (await approval).id == notice.approval_id


@pytest.mark.parametrize("was_received", [True, False], ids=["response lost", "request lost"])
async def test_receipts_decide_when_a_redemption_cannot_be_retried(oauth, broker, alice, monkeypatch, was_received):
    feed, has_rotated = await oauth.read_feed("mallory"), False

    async def withdraw_keys_during_redemption(path, form, send):
        nonlocal has_rotated
        if path != "/redeem" or has_rotated:
            return await send()
        if was_received:
            await send()
        has_rotated = True
        await run_broker_command(broker, "key", "rotate", "--now")
        await oauth.read_feed("mallory", cursor=feed["cursor"], keys=feed["keys"], wait=30)
        raise httpx.ReadError("connection lost")

    intercept_broker_requests(monkeypatch, withdraw_keys_during_redemption)
    approval, notice = await start_approval(broker, (await oauth.create_chain())["payments"])
    await alice.approve(notice.url)
    with pytest.raises(hopseal.AlreadyRedeemed if was_received else hopseal.NotApproved) as error:
        await approval
    if was_received:
        assert error.value.receipt.id == notice.approval_id
    else:
        assert error.value.reason == "cancelled"


async def test_approval_token_that_expires_before_redemption_is_replaced(
    oauth, broker, alice, advance_clock, monkeypatch
):
    token_count = 0

    async def delay_first_token(path, form, send):
        nonlocal token_count
        response = await send()
        if "auth_req_id" in form and response.is_success:
            token_count += 1
            if token_count == 1:
                advance_clock(121)
        return response

    intercept_broker_requests(monkeypatch, delay_first_token)
    approval, notice = await start_approval(broker, (await oauth.create_chain())["payments"])
    await alice.approve(notice.url)
    assert ((await approval).id, token_count) == (notice.approval_id, 2)


async def test_lease_is_taken_and_renewed_in_the_background_through_outages(oauth, broker, advance_clock, monkeypatch):
    monkeypatch.setattr("hopseal.client.token_source.MAX_TIMER_SECONDS", 0.02)
    chain = await oauth.create_chain()
    await oauth.create_approval(chain=chain)
    token_source = create_token_source(broker, "booking", chain["booking"])
    async with broker.stopped():
        await token_source.ensure_lease()
        assert token_source.lease is None
    await wait_for_new_lease(token_source, None)

    first_lease = token_source.lease
    async with broker.stopped():
        advance_clock(HOUR / 2 + 1)
        assert await token_source.get_credential() == first_lease
    await wait_for_new_lease(token_source, first_lease)
    assert decode_claims(token_source.lease)["exp"] >= decode_claims(first_lease)["exp"] + HOUR / 2

    await token_source.release()
    assert_oauth_error(await oauth.refresh("booking", first_lease, "payments"), "invalid_grant", "revoked")


async def test_idle_agent_uses_its_lease_only_until_it_expires(oauth, broker, advance_clock):
    token_source = create_token_source(broker, "booking", (await oauth.create_chain())["booking"])
    await token_source.ensure_lease()
    lease = token_source.lease
    advance_clock(HOUR - 60)
    assert await token_source.get_credential() == lease
    advance_clock(61)
    with pytest.raises(hopseal.BrokerError) as error:
        await token_source.get_credential()
    assert error.value.answer["reason"] == "not_renewable"


async def test_ensure_lease_logs_a_rejection_without_raising(oauth, broker, caplog):
    chain = await oauth.create_chain()
    token_source = create_token_source(broker, "booking", chain["booking"])
    assert_success(await oauth.revoke("app", chain["lease"]))
    await token_source.ensure_lease()
    assert token_source.lease is None
    assert "Could not take or renew a lease" in caplog.text


async def test_ensure_lease_returns_while_the_broker_does_not_respond(oauth, broker, monkeypatch):
    monkeypatch.setattr("hopseal.client.token_source.ENSURE_LEASE_TIMEOUT_SECONDS", 0.02)
    token_source, resumed = (
        create_token_source(broker, "booking", (await oauth.create_chain())["booking"]),
        asyncio.Event(),
    )

    async def block_until_resumed(path, form, send):
        await resumed.wait()
        return await send()

    intercept_broker_requests(monkeypatch, block_until_resumed)
    await token_source.ensure_lease()
    assert token_source.lease is None
    resumed.set()
    await wait_for_new_lease(token_source, None)


@pytest.mark.parametrize("parameter", ["refresh_token", "login_hint_token"])
async def test_lease_that_expires_in_transit_is_renewed(oauth, broker, advance_clock, monkeypatch, parameter):
    async def post_after_expiry(client, endpoint, form, **options):
        if parameter in form and not sent_leases:
            advance_clock(2 * HOUR)
        if parameter in form:
            sent_leases.append(form[parameter])
        return await post(client, endpoint, form, **options)

    chain, post, sent_leases = await oauth.create_chain(), BrokerClient.post, []
    await oauth.create_approval(chain=chain)
    monkeypatch.setattr(BrokerClient, "post", post_after_expiry)
    if parameter == "refresh_token":
        token_source = create_token_source(broker, "booking", chain["booking"])
        await token_source.ensure_lease()
        assert await HopAuth(token_source.agent, token_source.build_grant, broker.url("payments")).token()
    else:
        task, _ = await start_approval(broker, chain["payments"])
        task.cancel()
        await asyncio.wait([task])
    assert len(set(sent_leases)) == 2
