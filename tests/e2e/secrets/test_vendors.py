"""Connections to third parties whose OAuth servers differ from RFC 6749."""

import pytest
from pydantic import ValidationError
from starlette.responses import JSONResponse

import hopseal
from hopseal_broker.rules.policy import Connection
from hopseal_broker.rules.vendors import VENDORS, select_vendor
from hopseal_broker.testing.loopback import bind_socket, serve_app
from tests.e2e.secrets.vendor_server import INSTANCE_URL, VendorServer
from tests.support.oauth_client import assert_oauth_error, assert_success

READ = {"type": "account", "connection": "calendar", "scope": "read"}


@pytest.fixture
def vendor():
    return "standard"


@pytest.fixture
async def server(vendor):
    server, listener = VendorServer(vendor), bind_socket()
    server.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with serve_app(server.app, listener):
        yield server


@pytest.fixture
def endpoints(server, vendor):
    urls = {"authorization_endpoint": f"{server.url}/authorize", "token_endpoint": f"{server.url}/token"}
    return urls | {"vendor": vendor}


@pytest.fixture
def connect_and_approve(oauth, alice, connect):
    async def run_flow():
        """Returns the page that the user signed, and the approval token."""
        request = await oauth.create_approval(READ)
        assert (await connect(alice, request["url"])).headers["location"] == request["url"]
        page = (await alice.http.get(request["url"])).text
        await alice.approve(request["url"])
        return page, assert_success(await oauth.poll(request))["access_token"]

    return run_flow


@pytest.mark.parametrize("vendor", sorted(VENDORS.keys() - {"standard"}))
async def test_vendor_connects_refreshes_and_reports_a_revoked_grant(oauth, alice, server, vendor, connect_and_approve):
    page, token = await connect_and_approve()
    has_unstated_scope = vendor in ("github", "notion")
    assert ("may carry all that this connection allows" in page) == has_unstated_scope
    assert ("data-wider-scope" in page) == has_unstated_scope
    released = assert_success(await oauth.redeem(token, READ))["secrets"]
    assert released["access_token"] == server.access_token
    assert released["scope"] == ("read write" if has_unstated_scope else "read")
    assert "private" not in released.values()
    assert "secrets" in assert_success(await oauth.redeem(await oauth.get_approval_token(alice, READ), READ))

    server.refresh_tokens.clear()
    assert_oauth_error(
        await oauth.redeem(await oauth.get_approval_token(alice, READ), READ), "invalid_grant", "pending"
    )
    for url in (await alice.wait_for_next_request(), "/account"):
        assert "expired or was revoked there" in (await alice.http.get(url)).text


@pytest.mark.parametrize("scope", ["", " ", None])
async def test_unstated_scope_is_shown_before_the_first_signature(oauth, server, connect_and_approve, scope):
    server.overrides = {"scope": scope}
    page, token = await connect_and_approve()
    assert "may carry all that this connection allows" in page
    assert "Change your calendar" in page
    assert assert_success(await oauth.redeem(token, READ))["secrets"]["scope"] == "read write"


async def test_refresh_omits_a_rejected_scope_and_the_sdk_gets_instance_url(a2a_harness, alice, server, connect):
    async def execute(context, task):
        tokens.append(await hopseal.caller().account("calendar", "read"))
        await task.complete()

    tokens, server.vendor = [], "salesforce"
    server.overrides = {"refresh_token": "fixed"}
    server.refresh_tokens.add("fixed")
    await a2a_harness.serve_chain(execute)
    task = await a2a_harness.send("travel")
    await connect(alice, url := await alice.wait_for_next_request())
    await alice.approve(url)
    await task.result()
    [token] = tokens
    assert isinstance(token, hopseal.Secret)
    assert (token.reveal(), repr(token), server.request_count) == (server.access_token, "<Secret>", 3)
    assert token.members == {"instance_url": INSTANCE_URL, "scope": "read", "token_type": "Bearer"}


@pytest.mark.parametrize(
    ("status", "code", "headers", "expected_count"),
    [(503, "invalid_grant", {}, 2), (403, "unauthorized_client", {}, 2), (429, "slow", {"Retry-After": "25"}, 1)],
)
async def test_outage_backs_off_and_retains_the_grant(
    oauth, alice, server, connect_and_approve, status, code, headers, expected_count
):
    _, token = await connect_and_approve()
    server.error_response, server.request_count = JSONResponse({"error": code}, status, headers), 0
    for _ in range(3):
        assert_oauth_error(await oauth.redeem(token, READ), "temporarily_unavailable", "Nothing was spent", 503)
    assert server.request_count == expected_count
    assert "See your calendar" in (await alice.http.get("/account")).text


async def test_missing_refresh_token_is_shown_before_the_signature(oauth, server, connect_and_approve, caplog):
    server.issues_refresh_tokens = False
    page, token = await connect_and_approve()
    assert "gets the same token" in page
    assert "issued no refresh_token" in caplog.text
    assert assert_success(await oauth.redeem(token, READ))["secrets"]["access_token"] == server.access_token


async def test_missing_scope_is_logged(oauth, alice, server, connect, caplog):
    server.overrides = {"scope": "READ"}
    assert "only a part" in (await connect(alice, (await oauth.create_approval(READ))["url"])).text
    assert "lacks 'read', and has 'READ'" in caplog.text


def test_token_endpoint_host_selects_the_vendor():
    assert select_vendor(None, "https://acme.my.salesforce.com/token") is VENDORS["salesforce"]
    assert select_vendor(None, "https://notsalesforce.com/token") is VENDORS["standard"]
    assert select_vendor("standard", "https://slack.com/token") is VENDORS["standard"]


def test_google_scope_aliases_are_equal():
    normalize = VENDORS["google"].normalize_scope
    assert normalize("email") == normalize("https://www.googleapis.com/auth/userinfo.email") != normalize("profile")


@pytest.mark.parametrize(
    ("change", "reason"), [({"vendor": "other"}, "must be one of"), ({"token_members": ["id_token"]}, "must not name")]
)
def test_invalid_connection_setting_is_rejected(change, reason):
    urls = dict.fromkeys(("authorization_endpoint", "token_endpoint"), "https://example.com/oauth")
    with pytest.raises(ValidationError, match=reason):
        Connection.model_validate({"name": "A", "client_id": "a", "scopes": {}} | urls | change)
