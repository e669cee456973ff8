"""The `account` approval type: a user's account at a third party."""

import asyncio
import json

import pytest

import hopseal
from hopseal_broker.testing.person import PageRequestRejected
from tests.broker.pages.support import get_passkey_options, sign_options
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.polling import wait_until
from tests.support.processes import run_broker_command, run_replica
from tests.support.signing import decode_claims

READ = {"type": "account", "connection": "calendar", "scope": "read"}
READ_WRITE = READ | {"scope": "read write"}


@pytest.fixture
async def connected_account(oauth, alice, connect):
    request = await oauth.create_approval(READ_WRITE)
    with pytest.raises(PageRequestRejected, match="no Approve button"):
        await alice.approve(request["url"])
    assert (await connect(alice, request["url"])).headers["location"] == request["url"]
    await alice.deny(request["url"])


async def test_each_redemption_returns_a_new_downscoped_token_and_no_refresh_token(
    oauth, alice, calendar, connected_account
):
    for _ in range(2):
        token = await oauth.get_approval_token(alice, READ)
        secrets = assert_success(await oauth.redeem(token, READ))["secrets"]
        assert secrets == {
            "access_token": calendar.issued[-2],
            "token_type": "Bearer",
            "scope": "read",
            "expires_in": 60,
        }
        assert assert_success(await oauth.redeem(token, READ))["secrets"] == secrets


async def test_connection_or_scope_outside_may_use_is_rejected(oauth):
    hop = (await oauth.create_chain())["payments"]
    for other in ({"scope": "read admin"}, {"connection": "bank"}):
        assert_oauth_error(await oauth.request_approval(hop, READ | other), "invalid_authorization_details", "may_use")


async def test_a_wider_token_is_released_only_once_the_page_has_shown_it(
    oauth, broker, alice, calendar, connected_account, tmp_path
):
    calendar.downscopes = False
    request = await oauth.create_approval(READ)
    first_signature = sign_options(alice, await get_passkey_options(alice, request["url"]))
    await alice.post(f"{request['url']}/approve", first_signature)
    token = assert_success(await oauth.poll(request))["access_token"]
    assert "secrets" not in assert_oauth_error(await oauth.redeem(token, READ), "invalid_grant", "pending")
    with pytest.raises(PageRequestRejected, match="challenge"):
        await alice.post(f"{request['url']}/approve", first_signature)
    assert (await alice.open(request["url"])).find_values("data-wider-scope") == ["read write"]
    await alice.approve(request["url"])
    response = assert_success(await oauth.redeem(assert_success(await oauth.poll(request))["access_token"], READ))
    assert response["secrets"]["scope"] == "read write"
    (tmp_path / "receipt.jwt").write_text(response["receipt"])
    await run_broker_command(broker, "receipt", "verify", tmp_path / "receipt.jwt")
    assert "secrets" in assert_success(await oauth.redeem(await oauth.get_approval_token(alice, READ), READ))


@pytest.mark.both_databases
@pytest.mark.parametrize("decision", ["approved", "denied"])
async def test_reopened_approval_retains_its_earlier_decision_in_the_audit_log(
    oauth, broker, alice, calendar, connected_account, decision
):
    calendar.downscopes = False
    chain = await oauth.create_chain()
    token = await oauth.get_approval_token(alice, READ, chain=chain)
    assert_oauth_error(await oauth.redeem(token, READ), "invalid_grant", "pending")
    decide = alice.approve if decision == "approved" else alice.deny
    await decide(await alice.wait_for_next_request())

    result = await run_broker_command(broker, "audit", "--chain", decode_claims(token)["txn"], "--json")
    events = [event for event in map(json.loads, result.stdout.splitlines()) if "approval_id" in event]
    assert [event["event"] for event in events] == ["asked", "approved", decision]
    assert events[1]["passkey"]


@pytest.mark.both_databases
async def test_a_rotating_refresh_token_survives_redemptions_at_two_processes(oauth, broker, alice, connected_account):
    tokens = [await oauth.get_approval_token(alice, READ) for _ in range(8)]
    async with run_replica(broker.config_file) as other:
        redemptions = [
            oauth.redeem(token, READ, at=other.at if index % 2 else None) for index, token in enumerate(tokens)
        ]
        assert (
            len(
                {assert_success(response)["secrets"]["access_token"] for response in await asyncio.gather(*redemptions)}
            )
            == 8
        )


async def test_a_grant_revoked_at_the_third_party_leads_to_a_reconnect(
    a2a_harness, alice, calendar, connect, connected_account
):
    async def execute(context, task):
        revealed.append((await hopseal.caller().account("calendar", "read")).reveal())
        await task.complete()

    revealed = []
    await a2a_harness.serve_chain(execute)
    calendar.refresh_tokens.clear()
    task = await a2a_harness.send("travel")
    await alice.approve(url := await alice.wait_for_next_request())
    await wait_until(alice.inbox)
    await connect(alice, url)
    await alice.approve(url)
    await task.result()
    assert revealed == [calendar.issued[-2]]


async def test_user_removes_a_connection(oauth, broker, alice, calendar, connected_account):
    token = await oauth.get_approval_token(alice, READ)
    await (await broker.person("bob")).post("/connections/calendar/remove")
    assert (await alice.open("/account")).find_values("data-connection") == ["calendar"]
    await alice.post("/connections/calendar/remove")
    assert ((await alice.open("/account")).find_values("data-connection"), calendar.revoked) == (
        [],
        [*calendar.refresh_tokens],
    )
    assert_oauth_error(await oauth.redeem(token, READ), "invalid_grant", "pending")


async def test_callback_is_accepted_only_in_the_initiating_browser(oauth, broker, alice):
    url, bob = (await oauth.create_approval(READ))["url"], await broker.person("bob")
    authorization_url = (await alice.post(f"{url}/connect")).json()["url"]
    callback_url = (await alice.http.get(authorization_url)).headers["location"]
    for user, link, reason in ((bob, callback_url, "not connecting"), (alice, callback_url + "x", "not the answer")):
        with pytest.raises(PageRequestRejected, match=reason):
            await user.open(link)


async def test_unstated_scope_counts_as_all_scopes_of_the_connection(oauth, alice, calendar, connected_account):
    calendar.response_hook = lambda response: response.pop("scope")
    assert_oauth_error(
        await oauth.redeem(await oauth.get_approval_token(alice, READ), READ), "invalid_grant", "pending"
    )
    (url,) = await alice.inbox()
    assert (await alice.open(url)).find_values("data-wider-scope") == ["hopseal:unstated read write"]


async def test_downscoped_grant_reopens_the_approval_and_offers_to_connect(oauth, alice, calendar, connected_account):
    calendar.response_hook = lambda response: response.update(scope="read")
    assert_oauth_error(
        await oauth.redeem(await oauth.get_approval_token(alice, READ_WRITE), READ_WRITE), "invalid_grant", "pending"
    )
    with pytest.raises(PageRequestRejected, match="no Approve button"):
        await alice.approve(await alice.wait_for_next_request())


async def test_unusable_token_response_does_not_lose_the_rotated_token(oauth, alice, calendar, connected_account):
    calendar.response_hook = lambda response: response.update(scope=["read"])
    token = await oauth.get_approval_token(alice, READ)
    assert_oauth_error(await oauth.redeem(token, READ), "temporarily_unavailable", "Nothing was spent", 503)
    calendar.response_hook = None
    assert assert_success(await oauth.redeem(token, READ))["secrets"]["scope"] == "read"


async def test_removing_a_connection_during_a_refresh_releases_nothing(oauth, alice, calendar, connected_account):
    calendar.response_hook = lambda _: alice.post("/connections/calendar/remove")
    assert_oauth_error(
        await oauth.redeem(await oauth.get_approval_token(alice, READ), READ), "invalid_grant", "pending"
    )
    assert {*calendar.refresh_tokens} <= {*calendar.revoked}


async def test_concurrent_retries_refresh_once(oauth, alice, calendar, connected_account):
    token = await oauth.get_approval_token(alice, READ)
    responses = await asyncio.gather(*(oauth.redeem(token, READ) for _ in range(6)))
    assert {assert_success(response)["secrets"]["access_token"] for response in responses} == {calendar.issued[-2]}


async def test_a_retry_after_a_revocation_gets_the_receipt_alone(oauth, alice, connected_account):
    chain = await oauth.create_chain()
    token = await oauth.get_approval_token(alice, READ, chain=chain)
    first = assert_success(await oauth.redeem(token, READ))
    assert_success(await oauth.revoke("app", chain["lease"]))
    assert assert_success(await oauth.redeem(token, READ)) == {"receipt": first["receipt"]}


async def test_partial_consent_is_reported(oauth, alice, calendar, connect):
    calendar.response_hook = lambda response: response.update(scope="read")
    url = (await oauth.create_approval(READ_WRITE))["url"]
    assert "only a part of the access" in (await connect(alice, url)).text
    calendar.response_hook = lambda response: response.update(scope="read,write")
    assert (await connect(alice, url)).headers["location"] == url
