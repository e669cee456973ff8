import time

import pytest
from sqlalchemy import insert

from hopseal_broker.store.approvals import requests
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Approval
from tests.broker.pages.support import (
    ACTION,
    STEP_UP,
    allow_all_approval_types,
    build_budget_parameter,
    expect_rejection,
    get_approval_state,
    get_page_text,
)
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.sample_config import PAYMENT
from tests.support.signing import decode_claims


@allow_all_approval_types
async def test_each_approval_type_attributes_its_text(oauth, alice):
    action = await get_page_text(alice, (await oauth.create_approval(ACTION))["url"])
    assert "Written by Payments, not checked ActionCancel booking booking LX-2291 <b>note</b> Left empty" in action
    scope = await get_page_text(alice, (await oauth.create_approval(STEP_UP))["url"])
    assert "in Hopseal's words Send mail as you" in scope
    assert "Good once" in scope
    assert "Written by" not in scope


@pytest.mark.both_databases
async def test_chain_shows_redeemed_amount_to_its_owner_only(broker, oauth, alice):
    chain = await oauth.create_chain(**build_budget_parameter("900"))
    chain_id = decode_claims(chain["travel"])["txn"]
    approval = await oauth.create_approval(PAYMENT | {"up_to": True}, chain=chain)
    assert "any amount up to 412.50 EUR" in await get_page_text(alice, approval["url"])
    await alice.approve(approval["url"])
    with expect_rejection("no_receipt", "has no receipt", 404):
        await alice.receipt(approval["url"])
    token = assert_success(await oauth.poll(approval))["access_token"]
    receipt = assert_success(await oauth.redeem(token, PAYMENT | {"amount": "300"}))["receipt"]
    assert await alice.receipt(approval["url"]) == receipt
    assert "It took 300.00 EUR" in await get_page_text(alice, approval["url"])
    account = await get_page_text(alice, "/account")
    for shown in ("Trip Assistant → Travel → Booking → Payments", "Spent300.00 EUR", "Approved and used 300.00 EUR"):
        assert shown in account

    bob = await broker.person("bob")
    assert "EUR" not in await get_page_text(bob, "/account")
    for operation in (bob.receipt, bob.deny_and_stop):
        with expect_rejection("no_such_approval", "no request at this address", 404):
            await operation(approval["url"])
    with expect_rejection("no_such_job", "no job at this address", 404):
        await bob.stop(chain_id)
    assert "is stopped" not in await get_page_text(alice, f"/account?stopped={chain_id}")

    await alice.stop(chain_id)
    assert "is stopped. Running jobs No job is running" in await get_page_text(alice, f"/account?stopped={chain_id}")
    assert "is stopped" not in await get_page_text(bob, f"/account?stopped={chain_id}")
    assert_oauth_error(await oauth.request_approval(chain["payments"]), "invalid_request", "revoked")


@pytest.mark.parametrize("withdrawn", [False, True])
async def test_deny_and_stop_ends_the_chain_even_if_the_request_was_withdrawn(oauth, alice, withdrawn):
    chain = await oauth.create_chain()
    approval, other = (
        await oauth.create_approval(chain=chain),
        await oauth.create_approval(PAYMENT | {"amount": "1"}, chain=chain),
    )
    if withdrawn:
        await oauth.revoke("payments", approval["auth_req_id"])
    await alice.deny_and_stop(approval["url"])
    assert await get_approval_state(alice, approval["url"]) == ("cancelled" if withdrawn else "denied")
    assert await get_approval_state(alice, other["url"]) == "cancelled"
    assert "This job is stopped" in await get_page_text(alice, approval["url"])
    assert_oauth_error(await oauth.request_approval(chain["payments"]), "invalid_request", "revoked")


@pytest.mark.both_databases
async def test_history_pagination_has_no_gaps_or_duplicates(broker, alice, url):
    store, now = broker.broker.store, int(time.time())
    template_row = rows.get_column_values(await store.read(requests.get_approval, url.rpartition("/")[2]))
    past_rows = [
        template_row | {"id": f"{index:032x}", "state": "denied", "asked_at": now - 99 + index // 7}
        for index in range(50)
    ]
    await store.write(lambda connection: connection.execute(insert(Approval), past_rows).close())
    listed_ids, next_links = [], ["/account"]
    while next_links:
        page = await alice.open(next_links[0])
        listed_ids += [href.rpartition("/")[2] for href in page.find_values("href", having="data-past")]
        next_links = page.find_values("href", having="data-older")
    assert listed_ids == [row["id"] for row in reversed(past_rows)]


async def test_live_chains_are_paginated(oauth, alice):
    chain_ids = {decode_claims(assert_success(await oauth.start())["access_token"])["txn"] for _ in range(6)}
    first = await alice.open("/account")
    second = await alice.open(first.find_values("href", rel="next")[0])
    assert sorted(first.find_values("data-job") + second.find_values("data-job")) == sorted(chain_ids)
