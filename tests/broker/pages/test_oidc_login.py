"""Sign-in at a mock provider with injected faults. test_oidc_login_interop.py uses a third-party provider."""

import base64
import gzip
import json
from urllib.parse import quote

import httpx
import pytest
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from joserfc.jwk import ECKey

from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import User
from hopseal_broker.store.oauth import bulk_revocation
from tests.broker.pages.support import CLIENT_SECRET, expect_rejection
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.signing import OMIT, decode_claims

pytestmark = pytest.mark.usefixtures("oidc_login_settings")


async def test_the_request_has_pkce_a_nonce_and_max_age(broker, provider, anonymous_client):
    page = (await anonymous_client.http.get("/inbox")).text
    assert "Continue with Corp" in page
    assert "Continue with closed" not in page
    url = await anonymous_client.leave_for("corp")
    first_request, second_request = (
        httpx.URL(request_url).params for request_url in (url, await anonymous_client.leave_for("corp"))
    )
    assert all(first_request[name] != second_request[name] for name in ("state", "nonce", "code_challenge"))
    assert (first_request["max_age"], first_request["code_challenge_method"], first_request["response_type"]) == (
        "120",
        "S256",
        "code",
    )
    assert first_request["redirect_uri"] == f"{broker.issuer}/providers/corp/callback"
    assert provider.metadata_fetches == 1

    response = await anonymous_client.http.get(provider.authorize(str(httpx.URL(url, params=second_request))))
    assert "cross-origin-opener-policy" not in response.headers  # An app's pop-up keeps its opener.
    [(headers, form)] = provider.token_requests
    assert create_s256_code_challenge(form["code_verifier"]) == second_request["code_challenge"]
    assert form["redirect_uri"] == first_request["redirect_uri"]
    assert base64.b64decode(headers["Authorization"][6:]).decode() == f"hopseal:{quote(CLIENT_SECRET, safe='')}"
    assert list(anonymous_client.http.cookies) == ["hopseal-sign-in"]
    assert await anonymous_client.inbox() == []


@pytest.mark.parametrize(
    ("oidc_login_settings", "secret"),
    [({}, CLIENT_SECRET), ({"client_secret": ""}, None)],
    indirect=["oidc_login_settings"],
)
async def test_client_secret_post_is_used_when_the_provider_requires_it(
    provider, anonymous_client, sign_in_at_provider, secret
):
    provider.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_post"]
    await sign_in_at_provider(anonymous_client)
    await sign_in_at_provider(anonymous_client)
    headers, form = provider.token_requests[-1]
    assert (form["client_id"], form.get("client_secret")) == ("hopseal", secret)
    assert (headers["Authorization"], headers["Cookie"]) == (None, None)


@pytest.mark.broker(issuer_path="/auth")
async def test_return_path_is_limited_to_broker_pages(broker, oauth, provider, anonymous_client, sign_in_at_provider):
    for url in (f"{broker.issuer}/approvals/0a", oauth.build_authorize_url(state="a b&c/é")):
        anonymous_client.http.cookies.clear()
        assert await sign_in_at_provider(anonymous_client, url=url) == url
    assert (
        decode_claims(assert_success(await oauth.exchange_code(await anonymous_client.allow(url)))["access_token"])[
            "sub"
        ]
        == "corp|alice"
    )
    for return_path in ("//other.test", "https://other.test", "@other.test", "/sign-out", "/authorize?a\r\nX: y", ""):
        url = (await anonymous_client.post("/providers/corp/sign-in", {"back": return_path})).json()["url"]
        assert await anonymous_client.come_back(provider.authorize(url)) == f"{broker.issuer}/inbox"
    longest = "/authorize?".ljust(2600, "x")
    assert len((await anonymous_client.post("/providers/corp/sign-in", {"back": longest})).headers["set-cookie"]) < 4050
    with expect_rejection("link_too_long", "push the request"):
        await anonymous_client.post("/providers/corp/sign-in", {"back": longest + "x"})


async def test_invalid_id_token_creates_no_session(anonymous_client, sign_in_at_provider):
    for change, reason in [
        ({"nonce": "another"}, "nonce of another sign-in"),
        ({"nonce": "é"}, "nonce of another sign-in"),
        ({"nonce": OMIT}, "needs nonce"),
        ({"aud": "app-client"}, "audience 'hopseal'"),
        ({"aud": ["hopseal", "app-client"]}, "azp"),
        ({"azp": "app-client"}, "azp"),
        ({"iss": "https://other.test"}, "another issuer"),
        ({"exp": 1}, "expired"),
        ({"iat": OMIT}, "needs iat"),
        ({"auth_time": "now"}, "needs auth_time"),
        ({"auth_time": 2**39}, "auth_time in the future"),
        ({"sub": OMIT}, "needs sub"),
        ({"header": {"typ": "at+jwt"}}, "is an access token"),
        ({"typ": "Bearer"}, "is an access token"),
        ({"header": {"alg": "none"}}, "not signed with one of"),
        ({"key": ECKey.generate_key(auto_kid=True)}, "unknown key"),
    ]:
        with expect_rejection("provider_refused", reason):
            await sign_in_at_provider(anonymous_client, **change)
        assert "hopseal-sign-in" not in anonymous_client.http.cookies
    await sign_in_at_provider(anonymous_client, aud=["hopseal", "project"], azp="hopseal")


async def test_invalid_callback_causes_no_token_request(provider, anonymous_client, sign_in_at_provider, advance_clock):
    for overrides, code, reason in [
        ({"state": "another"}, "stale_sign_in", "not the answer"),
        ({"state": "é"}, "stale_sign_in", "not the answer"),
        ({"state": OMIT}, "stale_sign_in", "not the answer"),
        ({"iss": f"{provider.issuer}/other"}, "provider_refused", "name it as the issuer"),
        ({"iss": OMIT}, "provider_refused", "name it as the issuer"),
        ({"code": OMIT}, "provider_refused", "no code"),
        ({"error": "access_denied"}, "provider_refused", "answered access_denied"),
        ({"error": "Call 555 0100"}, "provider_refused", "an unknown error"),
    ]:
        with expect_rejection(code, reason):
            await sign_in_at_provider(anonymous_client, answer=overrides)
    callback = provider.authorize(await anonymous_client.leave_for("corp"))
    with expect_rejection("stale_sign_in", "no sign-in under way at other"):
        await anonymous_client.come_back(callback.replace("/corp/", "/other/"))
    with expect_rejection("invalid_request", "more than once"):
        await anonymous_client.come_back(f"{callback}&code=another")
    cookie = anonymous_client.http.cookies["hopseal-attempt"]
    anonymous_client.http.cookies.clear()
    for anonymous_client.http.headers["Cookie"] in ("", "hopseal-attempt=x", f"hopseal-attempt={cookie[:60]}"):
        with expect_rejection("stale_sign_in", "no sign-in under way at Corp"):
            await anonymous_client.come_back(callback)
    anonymous_client.http.headers["Cookie"] = f"hopseal-attempt={cookie}"
    advance_clock(600)
    with expect_rejection("stale_sign_in", "took too long"):
        await anonymous_client.come_back(callback)
    for name in ("closed", "local", "%00"):
        with expect_rejection("no_such_page", "no page", 404):
            await anonymous_client.come_back(f"/providers/{name}/callback")
    assert provider.token_requests == []


@pytest.mark.both_databases
async def test_callback_is_single_use(provider, anonymous_client):
    callback = provider.authorize(await anonymous_client.leave_for("corp"))
    cookies = httpx.Cookies(anonymous_client.http.cookies)
    await anonymous_client.come_back(callback)
    anonymous_client.http.cookies = cookies
    with expect_rejection("stale_sign_in", "already finished"):
        await anonymous_client.come_back(callback)


async def test_a_broken_token_endpoint_is_logged_without_secrets(
    provider, anonymous_client, sign_in_at_provider, caplog
):
    with expect_rejection("provider_refused", "did not accept its code"):
        await sign_in_at_provider(anonymous_client, answer={"code": "unknown \0é"})
    echo = json.dumps({"error": "invalid_client", "error_description": CLIENT_SECRET}).encode()
    for provider.token_response, expected_log in [
        ((401, {}, echo), "401 with invalid_client"),
        ((400, {}, json.dumps({"error": CLIENT_SECRET}).encode()), "400 with an unknown error"),
        ((307, {"Location": "/elsewhere"}, b""), "answered 307"),
        ((200, {}, b" " * 300_000), "more than 262144 bytes"),
        ((200, {"Content-Encoding": "gzip"}, gzip.compress(b"{}")), "without a JSON object"),
        ((200, {}, b"[" * 5000), "without a JSON object"),
        ((200, {}, b'{"id_token": 1}'), "no id_token"),
        ((200, {"Content-Length": "9"}, b"{}"), "did not answer"),
    ]:
        provider.token_requests.clear()
        with expect_rejection("temporarily_unavailable", "cannot work with Corp", 503):
            await sign_in_at_provider(anonymous_client)
        assert expected_log in caplog.messages[-2]  # The last message is the error response.
        assert len(provider.token_requests) == 1
    assert "s3cret" not in caplog.text


async def test_invalid_provider_metadata_is_rejected(
    provider, anonymous_client, sign_in_at_provider, caplog, advance_clock
):
    valid_metadata = provider.metadata
    for change, expected_log in [
        ({"issuer": "https://other.test"}, "another issuer"),
        ({"authorization_endpoint": "javascript:alert(1)"}, "authorization_endpoint is not an absolute"),
        ({"authorization_endpoint": "http://other.test/"}, "authorization_endpoint must be https"),
        ({"token_endpoint": []}, "no token_endpoint"),
        ({"token_endpoint": f"http://localhost:{provider.server_port}/token"}, "private_hosts"),
    ]:
        provider.metadata = valid_metadata | change
        with expect_rejection("temporarily_unavailable", "cannot work with Corp", 503):
            await sign_in_at_provider(anonymous_client)
        assert expected_log in caplog.messages[-2]  # The last message is the error response.
        advance_clock(300)
    assert provider.token_requests == []


async def test_disabled_user_cannot_sign_in(broker, anonymous_client, sign_in_at_provider):
    await broker.broker.store.write(bulk_revocation.disable_user, "corp|alice", by="test", now=0)
    with expect_rejection("access_denied", "disabled", 403):
        await sign_in_at_provider(anonymous_client)


@pytest.mark.parametrize("oidc_login_settings", [{"subject_claim": "oid"}], indirect=True)
async def test_subject_claim_maps_session_and_app_token_to_one_principal(
    oauth, provider, anonymous_client, sign_in_at_provider
):
    await sign_in_at_provider(anonymous_client, "sub-at-the-broker", oid="0a")
    hop = assert_success(await oauth.start(provider.issue_token("sub-at-the-app", oid="0a")))["access_token"]
    page = await anonymous_client.open(oauth.build_authorize_url())
    assert page.find_values("value", name="principal") == [decode_claims(hop)["sub"]] == ["corp|0a"]
    assert_oauth_error(await oauth.start(), "invalid_request", "needs oid")
    with expect_rejection("provider_refused", "needs oid"):
        await sign_in_at_provider(anonymous_client)


@pytest.mark.both_databases
async def test_each_sign_in_replaces_the_name_and_email(broker, anonymous_client, sign_in_at_provider):
    email = {"email": "a@corp.test", "email_verified": True}
    for claims, stored, shown in [
        (email | {"name": "Alice <A>"}, ("Alice <A>", "a@corp.test"), "Alice &lt;A&gt;"),
        (email | {"name": "Alice\u202e"}, (None, "a@corp.test"), "a@corp.test"),
        (email | {"email_verified": "true", "name": "\ud800"}, (None, None), "alice"),
        (email | {"email": "a\0@corp.test", "name": ["x"]}, (None, None), "alice"),
    ]:
        await sign_in_at_provider(anonymous_client, **claims)
        user = await broker.broker.store.read(rows.find_row, User)
        assert (user.name, user.email) == stored
        assert f"<bdi>{shown} (Corp)</bdi>" in (await anonymous_client.http.get("/inbox")).text


async def test_userinfo_supplies_a_missing_name_and_email(
    broker, provider, anonymous_client, sign_in_at_provider, caplog
):
    provider.metadata["userinfo_endpoint"] = f"{provider.issuer}/userinfo"
    profile = {"sub": "alice", "name": "Alice", "email": "a@corp.test", "email_verified": True}
    for userinfo, claims, expected in [
        (profile, {}, ("Alice", "a@corp.test")),
        (profile, {"name": "A", "email": "unverified@corp.test"}, ("A", "a@corp.test")),
        (profile | {"email_verified": False}, {"email_verified": True}, ("Alice", None)),
        (profile | {"sub": "bob"}, {}, (None, None)),
    ]:
        provider.userinfo = userinfo
        await sign_in_at_provider(anonymous_client, **claims)
        user = await broker.broker.store.read(rows.find_row, User)
        assert (user.name, user.email) == expected
    assert "sub that differs" in caplog.text
