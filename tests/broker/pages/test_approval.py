"""Only an approval's principal can see or decide it, and approving requires their passkey."""

import asyncio
import hashlib
import html
from dataclasses import replace

import pytest
import rfc8785

from tests.broker.pages.support import (
    expect_rejection,
    get_approval_state,
    get_passkey_options,
    open_event_stream,
    sign_options,
)
from tests.support.oauth_client import assert_success
from tests.support.sample_config import PAYMENT
from tests.support.signing import decode_claims, encode


async def test_the_passkey_signs_what_the_page_shows(oauth, alice):
    approval = await oauth.create_approval()
    text, options = (await alice.http.get(approval["url"])).text, await get_passkey_options(alice, approval["url"])
    for shown in ("412.50", "EUR", *PAYMENT["payee"].values(), "Trip Assistant", "Travel", "Booking", "Payments"):
        assert shown in text
    await alice.approve(approval["url"])
    assert await get_approval_state(alice, approval["url"]) == "approved"
    receipt = decode_claims(
        assert_success(await oauth.redeem(assert_success(await oauth.poll(approval))["access_token"]))["receipt"]
    )
    statement = {name: receipt[name] for name in ("nonce", "approval_id", "sub", "txn", "path", "details")}
    assert statement["details"] == PAYMENT
    assert options["challenge"] == encode(hashlib.sha256(rfc8785.dumps(statement)).digest())
    assert await get_approval_state(alice, approval["url"]) == "redeemed"


async def test_an_amount_keeps_its_currencys_decimals(oauth, alice):
    chain = await oauth.create_chain()
    for amount, currency, shown in [("1234.5", "EUR", "1,234.50"), ("5000", "JPY", "5,000"), ("1.234", "IQD", "1.234")]:
        approval = await oauth.create_approval(PAYMENT | {"amount": amount, "currency": currency}, chain=chain)
        assert f">{shown} <abbr" in (await alice.http.get(approval["url"])).text


async def test_an_agents_markup_is_shown_as_text(oauth, alice):
    name, payee_id, description, message = (f"</bdi><img src=x id={number}>&amp;" for number in range(4))
    details = PAYMENT | {"payee": {"name": name, "id": payee_id}, "description": description}
    url = (await oauth.create_approval(details, binding_message=message))["url"]
    for address, texts in [(url, (name, payee_id, description, message)), ("/inbox", (name,))]:
        async with open_event_stream(alice, f"{address}/events") as read_event:
            streamed = (await read_event())[1]["html"]
        for markup in (streamed, (await alice.http.get(address)).text):
            assert "<img src=x" not in markup
            assert all(html.escape(text) in markup for text in texts)


async def test_other_users_approval_is_indistinguishable_from_missing(broker, alice, url):
    bob, missing = await broker.person("bob"), broker.config.url(f"/approvals/{'0' * 32}")
    assertion_form = sign_options(alice, await get_passkey_options(alice, url))
    for method, suffix in [("GET", ""), ("GET", "/events"), ("POST", "/approve"), ("POST", "/deny")]:
        existing_response, missing_response = [
            await bob.http.request(method, base_url + suffix, data=assertion_form) for base_url in (url, missing)
        ]
        assert (existing_response.status_code, existing_response.text) == (404, missing_response.text)
        assert "no_such_approval" in existing_response.text
    assert (await bob.inbox(), await alice.inbox()) == ([], [url])


async def test_viewing_and_deciding_require_a_session(broker, alice, anonymous_client, url):
    missing = broker.config.url(f"/approvals/{'0' * 32}")
    assert (await anonymous_client.http.get(url)).text == (await anonymous_client.http.get(missing)).text
    for suffix in ("/approve", "/deny"):
        with expect_rejection("signed_out", "sign in", 403):
            await anonymous_client.post(url + suffix, sign_options(alice, await get_passkey_options(alice, url)))
    async with open_event_stream(anonymous_client, f"{url}/events") as read_event:
        assert await read_event() == ("signed-out", {})
    assert await get_approval_state(alice, url) == "pending"


async def test_invalid_assertion_leaves_approval_pending(broker, alice, url):
    bob, options = await broker.person("bob"), await get_passkey_options(alice, url)
    for passkey, reason in [
        (bob.passkey, "not one of yours"),
        (replace(bob.passkey, user_handle=alice.passkey.user_handle), "not one of yours"),
        (replace(alice.passkey, key=bob.passkey.key), "signature"),
        (replace(alice.passkey, user_handle=bob.passkey.user_handle), "user handle"),
        (replace(alice.passkey, user_verified=False), "not verified"),
        (replace(alice.passkey, user_present=False), "not present"),
        (replace(alice.passkey, rp_id="other.test"), "RP ID"),
        (replace(alice.passkey, client_data={"origin": "http://localhost:1"}), "origin"),
        (replace(alice.passkey, client_data={"type": "webauthn.create"}), "type"),
        (replace(alice.passkey, client_data={"topOrigin": "https://other.test"}), "in a frame"),
    ]:
        with expect_rejection("passkey_refused", reason):
            await alice.post(f"{url}/approve", sign_options(alice, options, passkey))
        assert await get_approval_state(alice, url) == "pending"
    await alice.approve(url)


@pytest.mark.both_databases
async def test_an_assertion_with_a_count_of_0_works_once_and_for_one_approval(oauth, alice):
    chain = await oauth.create_chain()
    first, second = [(await oauth.create_approval(chain=chain))["url"] for _ in range(2)]
    assertion_form = sign_options(alice, await get_passkey_options(alice, first))
    responses = await asyncio.gather(*(alice.http.post(f"{first}/approve", data=assertion_form) for _ in range(5)))
    assert sorted(response.status_code for response in responses) == [204, 409, 409, 409, 409]
    with expect_rejection("not_pending", "already approved", 409):
        await alice.post(f"{first}/approve", assertion_form)
    with expect_rejection("passkey_refused", "challenge"):
        await alice.post(f"{second}/approve", assertion_form)
    await alice.post("/sign-in/options")
    with expect_rejection("passkey_refused", "challenge"):
        await alice.post("/sign-in", assertion_form)
    assert await get_approval_state(alice, second) == "pending"


@pytest.mark.both_databases
async def test_cloned_passkey_cannot_approve(alice, url):
    alice.passkey.sign_count = 5
    await alice.sign_in()
    with expect_rejection("passkey_refused", "counter did not rise"):
        await alice.approve(url)
    assert await get_approval_state(alice, url) == "pending"


async def test_stale_page_cannot_approve_a_terminal_approval(oauth, alice, advance_clock):
    approvals = {state: await oauth.create_approval() for state in ("denied", "cancelled", "expired")}
    assertion_forms = {
        state: sign_options(alice, await get_passkey_options(alice, approval["url"]))
        for state, approval in approvals.items()
    }
    await alice.deny(approvals["denied"]["url"])
    await alice.deny(approvals["denied"]["url"])
    await oauth.revoke("payments", approvals["cancelled"]["auth_req_id"])
    advance_clock(600)
    for state, approval in approvals.items():
        with expect_rejection("not_pending", f"already {state}", 409):
            await alice.post(f"{approval['url']}/approve", assertion_forms[state])
        page = await alice.open(approval["url"])
        assert (page.find_values("data-state"), page.find_values("data-options")) == ([state], [])
    assert await alice.inbox() == []
