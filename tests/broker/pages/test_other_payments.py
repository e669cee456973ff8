"""The page of a pending payment lists the other payments of its chain."""

import json

import pytest
from playwright.async_api import expect

from hopseal_broker.store.approvals import chain_payments, requests
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Approval
from tests.broker.pages.support import ACTION, allow_all_approval_types, get_page_text, open_event_stream
from tests.support.browser import click_button, enrol
from tests.support.oauth_client import assert_success
from tests.support.sample_config import PAYMENT
from tests.support.signing import decode_claims

DAY = 86400


def build_payment(amount, name, **members):
    return PAYMENT | {"amount": amount, "payee": {"id": f"id-{amount}", "name": name}} | members


async def redeem_approval(oauth, approval, details=PAYMENT):
    return assert_success(await oauth.redeem(assert_success(await oauth.poll(approval))["access_token"], details))


@pytest.mark.both_databases
@allow_all_approval_types
async def test_page_lists_only_the_redeemed_and_open_payments_of_its_chain(oauth, alice):
    await oauth.create_approval(build_payment("1.00", "Other chain"))
    chain = await oauth.create_chain()
    await oauth.create_approval(ACTION, chain=chain)
    await alice.deny((await oauth.create_approval(build_payment("2.00", "Denied"), chain=chain))["url"])
    current = await oauth.create_approval(PAYMENT | {"amount": "99.00"}, chain=chain)
    assert "in this job" not in await get_page_text(alice, current["url"])

    paid = await oauth.create_approval(PAYMENT | {"amount": "500.00", "up_to": True}, chain=chain)
    await alice.approve(paid["url"])
    await redeem_approval(oauth, paid)
    await alice.approve((await oauth.create_approval(build_payment("30.00", "Taxi", up_to=True), chain=chain))["url"])
    await oauth.create_approval(build_payment("40", "<b>Museum</b>", currency="JPY"), chain=chain)
    text = await get_page_text(alice, current["url"])
    assert "Already paid in this job: 412.50 EUR to Hotel Lisboa Same payee ID as this request. Verified" in text
    assert (
        "Also requested in this job: up to 30.00 EUR to Taxi Approved, not yet used. A different payee ID. "
        "40 JPY to <b>Museum</b> Waiting for your answer. A different payee ID. Verified"
    ) in text
    assert "This is in addition to 1 payment already made in this job." in text


async def test_agent_responses_contain_no_other_payment(oauth, alice):
    chain = await oauth.create_chain()
    other = await oauth.create_approval(build_payment("77.77", "Clinic"), chain=chain)
    current = await oauth.create_approval(chain=chain)
    assert "77.77 EUR to Clinic" in await get_page_text(alice, current["url"])
    for url in (current["url"], f"{current['url']}/events"):
        response = await oauth.get(url, headers={"Authorization": f"DPoP {chain['payments']}"})
        assert "Clinic" not in response.text
    await alice.approve(current["url"])
    token = assert_success(await oauth.poll(current))["access_token"]
    receipt = assert_success(await oauth.redeem(token))["receipt"]
    claims = json.dumps([decode_claims(jwt) for jwt in (current["notice"], token, receipt)])
    assert "77.77" not in claims
    assert other["url"].rpartition("/")[2] not in claims


@pytest.mark.both_databases
async def test_each_list_is_limited_and_counts_the_rest(oauth, broker, alice):
    url = (await oauth.create_approval())["url"]
    store = broker.broker.store
    current = await store.read(requests.get_approval, url.rpartition("/")[2])

    def insert_payments(connection):
        for index in range(1, 21):
            values = current.model_dump() | {"minor_units": index * 100}
            # The order of redemption is the reverse of the order of the IDs.
            redemption = {"state": "redeemed", "redeemed_at": current.asked_at, "redemption_position": 100 - index}
            rows.insert_row(connection, Approval(**values | redemption | {"id": f"paid-{index:02}"}))
            state = "approved" if index == 1 else "pending"
            rows.insert_row(connection, Approval(**values | {"id": f"open-{index:02}", "state": state}))

    await store.write(insert_payments)
    listed = await store.read(chain_payments.list_other_payments, current, now=current.asked_at)
    assert [payment.approval_id for payment in listed.redeemed.payments] == ["paid-01", "paid-02", "paid-03"]
    assert [payment.approval_id for payment in listed.open.payments] == ["open-01", "open-20", "open-19"]
    assert (await get_page_text(alice, url)).count("And 17 more, 20 in all.") == 2


async def test_stream_drops_an_expired_payment_without_a_change_event(oauth, alice, monkeypatch):
    monkeypatch.setattr("hopseal_broker.pages.sse.HEARTBEAT_SECONDS", 3600)
    chain = await oauth.create_chain()
    current = await oauth.create_approval(chain=chain)
    await oauth.create_approval(build_payment("5.00", "Taxi"), chain=chain, requested_expiry="1")
    async with open_event_stream(alice, f"{current['url']}/events") as read_event:
        while "Taxi" in (fragment := (await read_event())[1])["html"]:
            assert fragment["summary"] == "This request is pending. Other payments in this job: 0 paid, 1 open"
    assert fragment["summary"] == "This request is pending"


@pytest.mark.broker(approval_seconds=3 * DAY, agents={"app": {"chain_seconds": 4 * DAY}})
async def test_open_page_updates_and_is_accessible(broker, oauth, page, check):
    await enrol(page, broker)
    chain = await oauth.create_chain()
    first = await oauth.create_approval(chain=chain)
    await page.goto(first["url"])
    await click_button(page, "Approve")
    await expect(page.get_by_text("can use your approval once")).to_be_visible()
    await page.goto((await oauth.create_approval(PAYMENT | {"amount": "430.00"}, chain=chain))["url"])
    await expect(page.get_by_role("timer")).to_have_text("2 days 23 h")
    open_payments = page.get_by_role("region", name="Also requested in this job")
    await expect(open_payments).to_contain_text("Approved, not yet used")

    await redeem_approval(oauth, first)
    paid_payments = page.get_by_role("region", name="Already paid in this job")
    await expect(paid_payments).to_contain_text("412.50 EUR to Hotel Lisboa")
    await expect(paid_payments.locator(".written")).to_have_text("Hotel Lisboa")
    await expect(open_payments).to_have_count(0)
    await oauth.create_approval(build_payment("1250000.00", "Airport transfers " * 3 + "Ltd", up_to=True), chain=chain)
    await check("other-payments", "Waiting for your answer")
    await expect(paid_payments).to_be_in_viewport(ratio=1)
