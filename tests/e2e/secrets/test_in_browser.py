"""Private input and account approvals in Chromium. The account is at an independent OAuth server."""

import pytest
from playwright.async_api import expect

from tests.e2e.secrets.test_private_input import PASSPORT
from tests.support import oidc_provider_mock
from tests.support.browser import click_button, enrol
from tests.support.oauth_client import assert_success

READ = {"type": "account", "connection": "calendar", "scope": "read"}


@pytest.fixture
def endpoints():
    with oidc_provider_mock.serve_mock_provider("alice-at-calendar") as issuer:
        yield {"authorization_endpoint": f"{issuer}/oauth2/authorize", "token_endpoint": f"{issuer}/oauth2/token"}


async def test_user_enters_private_input(oauth, broker, page, check):
    await enrol(page, broker)
    request = await oauth.create_approval(PASSPORT)
    await page.goto(request["url"])
    await check("private-input", "Only Payments gets what you type")
    await expect(page.get_by_text("Never type a password here")).to_be_visible()
    await page.get_by_label("Passport number").fill("X1234567")
    await click_button(page, "Approve")
    token = assert_success(await oauth.poll(request, wait=30))["access_token"]
    assert assert_success(await oauth.redeem(token, PASSPORT))["secrets"] == {"passport": "X1234567"}


async def test_user_connects_an_account_once_and_removes_it(oauth, broker, page, console, check):
    # The server's page names a stylesheet on a CDN, and has no icon.
    await page.route("https://**/*", lambda route: route.fulfill(content_type="text/css", body=""))
    console.expect(r"127\.0\.0\.1:\d+/favicon")
    await enrol(page, broker)
    tokens = set()
    for is_first in (True, False):
        request = await oauth.create_approval(READ)
        await page.goto(request["url"])
        await check("account-approval", "See your calendar")
        if is_first:
            await click_button(page, "Connect")
            await click_button(page, "Authorize as alice-at-calendar")
        await click_button(page, "Approve")
        token = assert_success(await oauth.poll(request, wait=30))["access_token"]
        tokens.add(assert_success(await oauth.redeem(token, READ))["secrets"]["access_token"])
        await expect(page.get_by_text("Approved and used")).to_be_visible()
    assert len(tokens) == 2
    await page.goto(broker.config.url("/account"))
    await check("connections", "Calendar")
    await click_button(page, "Remove Calendar")
    await expect(page.get_by_text("You connect one when")).to_be_visible()
