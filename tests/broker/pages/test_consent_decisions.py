"""Repeated and interrupted decisions on an authorization request."""

import asyncio

import httpx
import pytest

from hopseal_broker.testing import Person
from tests.broker.oauth.test_pushed_requests import build_consent_url, push_request
from tests.broker.pages.support import build_budget_parameter, expect_rejection, get_page_text
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.sample_config import BOOK, CHARGE


@pytest.fixture(params=["plain", "pushed"])
async def authorize_url(request, oauth):
    if request.param == "pushed":
        return build_consent_url(oauth, await push_request(oauth, **build_budget_parameter("900")))
    return oauth.build_authorize_url(**build_budget_parameter("900"))


async def submit_decision(user, url, decision, **fields):
    form = {"principal": "corp|alice", "scope": [BOOK, CHARGE], "decision": decision} | fields
    return (await user.post(url.replace("/authorize?", "/consent?"), form)).headers["location"]


@pytest.mark.both_databases
async def test_repeated_allow_returns_one_code_until_it_is_used(oauth, alice, authorize_url):
    [callback] = set(await asyncio.gather(*(submit_decision(alice, authorize_url, "allow") for _ in range(4))))
    lease = assert_success(await oauth.exchange_code(callback))["refresh_token"]
    assert await submit_decision(alice, authorize_url, "allow") == authorize_url
    assert_success(await oauth.refresh("app", lease, "travel"))
    assert len((await alice.open("/account")).find_values("data-job")) == 1


async def test_a_code_is_not_repeated_for_another_session_or_other_choices(broker, alice, authorize_url):
    await submit_decision(alice, authorize_url, "allow")
    for change in ({"budget": "5"}, {"scope": BOOK}):
        assert await submit_decision(alice, authorize_url, "allow", **change) == authorize_url
    async with Person(broker.issuer, alice.passkey) as second_session:
        await second_session.sign_in()
        assert await submit_decision(second_session, authorize_url, "allow") == authorize_url


async def test_a_decided_pushed_request_is_unusable_for_another_user(broker, oauth, alice):
    url, bob = build_consent_url(oauth, await push_request(oauth)), await broker.person("bob")
    await alice.allow(url)
    for decision in ("allow", "deny", "stop"):
        with expect_rejection("invalid_request_uri", "used"):
            await submit_decision(bob, url, decision, principal="local|bob")
    assert "can start its job" in await get_page_text(alice, url)


async def test_a_denied_pushed_request_can_be_denied_again_but_not_allowed(oauth, alice):
    url = build_consent_url(oauth, await push_request(oauth))
    for _ in range(2):
        assert "error=access_denied" in await submit_decision(alice, url, "deny")
    with expect_rejection("invalid_request_uri", "used"):
        await submit_decision(alice, url, "allow")


async def test_deny_after_allow_offers_to_stop_the_chain(
    oauth, alice, authorize_url, advance_clock, purge_expired_rows
):
    lease = assert_success(await oauth.exchange_code(await alice.allow(authorize_url)))["refresh_token"]
    for delay_seconds in (0, 900):  # The second is past the expiry of a request_uri.
        advance_clock(delay_seconds)
        await purge_expired_rows()
        assert await submit_decision(alice, authorize_url, "deny") == authorize_url
    assert "Its job is running" in await get_page_text(alice, authorize_url)
    assert "started is stopped" in await get_page_text(alice, await submit_decision(alice, authorize_url, "stop"))
    assert_oauth_error(await oauth.refresh("app", lease, "travel"), "invalid_grant", "revoked")
    assert "Its job has ended" in await get_page_text(alice, authorize_url)


async def test_stop_before_the_code_is_used_revokes_it(oauth, alice, authorize_url):
    callback = await alice.allow(authorize_url)
    assert "error=access_denied" in await submit_decision(alice, authorize_url, "stop")
    assert_oauth_error(await oauth.exchange_code(callback), "invalid_grant", "unknown")


async def test_an_unknown_parameter_does_not_reopen_an_allowed_request(oauth, alice):
    assert_success(await oauth.exchange_code(await alice.allow(oauth.build_authorize_url())))
    assert "Its job is running" in await get_page_text(alice, f"{oauth.build_authorize_url()}&unknown=1")


async def test_a_plain_request_whose_code_expired_can_be_allowed_again(oauth, alice, advance_clock):
    expired_callback = await alice.allow(oauth.build_authorize_url())
    advance_clock(61)
    assert_success(await oauth.exchange_code(await alice.allow(oauth.build_authorize_url())))
    assert_oauth_error(await oauth.exchange_code(expired_callback), "invalid_grant", "unknown")


async def test_empty_choices_survive_a_provider_sign_in(
    oidc_login_settings, oauth, anonymous_client, sign_in_at_provider
):
    url = await submit_decision(anonymous_client, oauth.build_authorize_url(), "allow", scope=[])
    page = await anonymous_client.open(await sign_in_at_provider(anonymous_client, url=url))
    assert len(page.find_values("value", name="scope")) == 2
    assert page.find_values("value", having="checked") == []


async def test_forged_choices_cannot_exceed_the_request(oauth, alice):
    url = httpx.URL(oauth.build_authorize_url(scope=BOOK, **build_budget_parameter("900")))
    url = str(url.copy_add_param("hopseal_choices", f"scope={BOOK}&scope={CHARGE}&budget=901"))
    assert (await alice.open(url)).find_values("value", having="checked") == [BOOK]
    with expect_rejection("refused", "not raise it above 900.00 EUR"):
        await alice.allow(url)


async def test_get_on_a_form_action_leads_to_its_page(broker, oauth, alice, url):
    for action, expected in [
        (oauth.build_authorize_url().replace("/authorize?", "/consent?"), oauth.build_authorize_url()),
        ("/consent", broker.config.url("/inbox")),
        ("/sign-out", broker.config.url("/inbox")),
        (f"{url}/deny", url),
        ("/account/jobs/0a/stop", broker.config.url("/account")),
    ]:
        assert (await alice.http.get(action)).headers["location"] == expected
