"""Sign-in at the third-party oidc-provider-mock. It listens on 127.0.0.1, which is cross-site to the broker."""

import secrets

import httpx
import pytest
from playwright.async_api import expect

from tests.broker.pages.support import get_approval_state
from tests.support.browser import click_button

SUB = "248289761001"

pytestmark = pytest.mark.filterwarnings("ignore::authlib.deprecate.AuthlibDeprecationWarning")


@pytest.fixture(scope="module")
def mock_issuer():
    from tests.support.oidc_provider_mock import serve_mock_provider  # Late, so that only these tests pay for Flask.

    with serve_mock_provider(SUB, name="Alice Almeida") as issuer:
        yield issuer


@pytest.fixture
def settings(settings, mock_issuer):
    table = {"issuer": mock_issuer, "name": "Acme", "client_id": "hopseal", "client_secret": "secret"}
    return settings | {"providers": {"corp": table}}


async def authorize_at_provider(url):
    async with httpx.AsyncClient(trust_env=False) as http:
        return (await http.post(url, data={"sub": SUB})).headers["location"]


@pytest.fixture
async def url(oauth, mock_issuer):
    """An approval whose chain the app started from its own ID token, for a user who has never signed in."""
    app = {"client_id": "app-client", "redirect_uri": "http://127.0.0.1/app"}
    parameters = app | {"response_type": "code", "scope": "openid", "nonce": secrets.token_urlsafe()}
    code = httpx.URL(
        await authorize_at_provider(httpx.URL(f"{mock_issuer}/oauth2/authorize", params=parameters))
    ).params["code"]
    async with httpx.AsyncClient(trust_env=False) as http:
        form = app | {"grant_type": "authorization_code", "code": code, "client_secret": "secret"}
        token = (await http.post(f"{mock_issuer}/oauth2/token", data=form)).json()["id_token"]
    return (await oauth.create_approval(chain=await oauth.create_chain(token)))["url"]


async def test_new_user_signs_in_enrols_and_approves(anonymous_client, url):
    assert (
        await anonymous_client.come_back(await authorize_at_provider(await anonymous_client.leave_for("corp", url)))
        == url
    )
    await anonymous_client.create_first_passkey()
    await anonymous_client.approve(url)
    assert await get_approval_state(anonymous_client, url) == "approved"


async def test_new_user_signs_in_enrols_and_approves_in_a_browser(page, console, url, advance_clock):
    async def sign_in_at_acme():
        await click_button(page, "Continue with Acme")
        await click_button(page, f"Authorize as {SUB}")
        await page.wait_for_url(url)

    # The provider's page names a stylesheet on a CDN, and has no icon.
    await page.route("https://**/*", lambda route: route.fulfill(content_type="text/css", body=""))
    console.expect(r"127\.0\.0\.1:\d+/favicon")
    await page.goto(url)
    await sign_in_at_acme()
    await expect(page.get_by_role("banner")).to_contain_text("Alice Almeida (Acme)")
    advance_clock(301)
    await page.reload()
    await sign_in_at_acme()
    await click_button(page, "Create passkey")
    await click_button(page, "Approve")
    await expect(page.get_by_text("can use your approval once")).to_be_visible()
