"""Invariants of every page: the Origin check, headers, cookies, the issuer's path and malformed input."""

import json
from http.cookies import SimpleCookie

import httpx
import pytest

from hopseal_broker.server.app import App
from hopseal_broker.testing import Person
from tests.broker.pages.support import create_invite_secret, expect_rejection, get_approval_state, get_passkey_options
from tests.support.oauth_client import assert_success
from tests.support.signing import encode

POST_PATHS = ("/enrol", "/enrol/options", "/sign-in", "/sign-in/options", "/sign-out", "/consent")
POST_PATHS += ("/providers/corp/sign-in", "/first-passkey", "/first-passkey/options")


async def test_every_post_requires_the_issuers_exact_origin(broker, alice, url):
    del alice.http.headers["Origin"]
    wrong_origins = [
        "null",
        "http://localhost",
        f"http://localhost:{broker.port + 1}",
        f"https://localhost:{broker.port}",
    ]
    wrong_origins += [f"http://127.0.0.1:{broker.port}", f"{alice.origin}.other.test"]
    for origins in [[], [alice.origin, "null"], *([origin] for origin in wrong_origins)]:
        headers = [("Accept", "application/json"), *(("Origin", origin) for origin in origins)]
        for path in (*POST_PATHS, f"{url}/approve", f"{url}/deny"):
            response = await alice.http.post(path, headers=headers)
            assert (response.status_code, response.json()["error"]) == (403, "wrong_origin"), (origins, path)
    assert await get_approval_state(alice, url) == "pending"


async def test_no_page_can_be_framed_or_cached_or_load_from_elsewhere(broker, oauth, alice, anonymous_client, url):
    responses = [
        await alice.http.get(path) for path in ("/", "/enrol", "/inbox", url, oauth.build_authorize_url(), "/no")
    ]
    responses += [
        await anonymous_client.http.get("/inbox"),
        await alice.http.post("/sign-out", headers={"Origin": "null"}),
    ]
    for response in responses:
        policy = dict(directive.split(" ", 1) for directive in response.headers["content-security-policy"].split("; "))
        assert policy["default-src"] == policy["frame-ancestors"] == policy["base-uri"] == "'none'"
        assert set(policy.values()) == {"'none'", "'self'"}
        assert ("form-action" in policy) == (response.url.path != "/authorize")
        headers = [response.headers[name] for name in ("x-frame-options", "cache-control", "x-content-type-options")]
        assert headers == ["DENY", "no-store", "nosniff"]


@pytest.mark.parametrize(
    ("prefix", "path", "secure"),
    [
        pytest.param("", "/", False),
        pytest.param("__Host-", "/", True, marks=pytest.mark.broker(issuer="https://b.test")),
        pytest.param("__Secure-", "/auth/", True, marks=pytest.mark.broker(issuer="https://b.test/auth")),
    ],
)
async def test_cookie_attributes_match_the_issuer_url(broker, prefix, path, secure):
    jar = SimpleCookie()

    async def record_cookies(response):
        for header in response.headers.get_list("set-cookie"):
            jar.load(header)

    async with Person(broker.issuer, transport=httpx.ASGITransport(App(broker.broker))) as bob:
        bob.http.event_hooks["response"].append(record_cookies)
        await bob.enrol(await broker.invite("bob"))
        assert await bob.inbox() == []
    assert {name: cookie["samesite"] for name, cookie in jar.items()} == {
        f"{prefix}hopseal-sign-in": "lax",
        f"{prefix}hopseal-challenge": "strict",
    }
    for cookie in jar.values():
        assert (cookie["path"], bool(cookie["secure"]), cookie["httponly"], cookie["domain"]) == (
            path,
            secure,
            True,
            "",
        )


@pytest.mark.broker(issuer_path="/auth/hopseal")
async def test_an_issuer_with_a_path_keeps_every_link_under_it(broker, oauth, alice, url):
    await alice.sign_out()
    await alice.sign_in()
    assert_success(await oauth.exchange_code(await alice.allow(oauth.build_authorize_url())))
    for address in ("/enrol", "/inbox", url, oauth.build_authorize_url(state="undecided")):
        page = await alice.open(address)
        for attribute in ("href", "src", "action", "data-events", "data-next"):
            assert all(link.startswith(f"{broker.issuer}/") for link in page.find_values(attribute))
    for link in page.find_values("src") + page.find_values("href", having="rel"):
        assert (await alice.http.get(link)).status_code == 200
    home = await alice.http.get(broker.issuer, headers={"Host": "other.test"})
    assert home.headers["location"] == f"{broker.issuer}/inbox"
    await alice.approve(await alice.wait_for_next_request())
    assert await get_approval_state(alice, url) == "approved"


@pytest.mark.both_databases
async def test_malformed_requests_are_never_a_server_error(oauth, alice, url):
    bodies = [b"", b"\xff", b"invite=%ff", b"invite=%00&credential=%00", b"invite=a&invite=b", b"a=1&" * 100]
    for path in ("/enrol", "/enrol/options", "/sign-in", "/consent", f"{url}/approve"):
        for body in bodies:
            assert (await alice.http.post(path, content=body)).status_code == 400, (path, body)
    for body in bodies:
        response = await alice.http.post(oauth.build_authorize_url().replace("/authorize", "/consent"), content=body)
        assert response.headers["location"] == oauth.build_authorize_url()
    with expect_rejection("invalid_request", "larger than 32768 bytes", 413):
        await alice.post("/sign-in", {"credential": "x" * 33_000})
    for path in ("/approvals/%00", "/approvals/%ff/events", "/static/x/..%2fsite.py", "/static/x/%00", "/inbox/"):
        assert (await alice.http.get(path)).status_code == 404, path
    for query in ("", "%ff=%ff", "client_id=%00", "client_id=app&client_id=app"):
        with expect_rejection("invalid_request", ""):
            await alice.open(f"/authorize?{query}")
    for value in (b"", b"\xff", b'"\\000"', b"x" * 4000):
        headers = {"Cookie": b"hopseal-sign-in=%b; hopseal-challenge=%b" % (value, value)}
        assert 'data-page="sign_in"' in (await alice.http.get("/inbox", headers=headers)).text
        assert "stale_challenge" in (await alice.http.post("/sign-in", headers=headers)).text


def generate_malformed_credentials(credential):
    yield from ("x", "null", "[]", "{}", "[" * 5000)
    for invalid_value in (None, 1, [], "", "\ud800", encode(b"\xff" * 40), encode([])):
        yield json.dumps(credential | {"rawId": invalid_value})
        yield json.dumps(credential | {"response": invalid_value})
        for name in credential["response"].keys() - {"userHandle"}:
            yield json.dumps(credential | {"response": credential["response"] | {name: invalid_value}})


async def test_malformed_credential_is_rejected(broker, alice, anonymous_client, url):
    invite = await create_invite_secret(broker, "bob")
    creation = (await anonymous_client.post("/enrol/options", {"invite": invite})).json()
    for user, path, credential in [
        (anonymous_client, "/enrol", anonymous_client.passkey.create(creation, alice.origin)),
        (alice, "/sign-in", alice.passkey.get((await alice.post("/sign-in/options")).json(), alice.origin)),
        (alice, f"{url}/approve", alice.passkey.get(await get_passkey_options(alice, url), alice.origin)),
    ]:
        for text in generate_malformed_credentials(credential):
            with expect_rejection("passkey_refused", "The passkey was refused"):
                await user.post(path, {"invite": invite, "credential": text})
        await user.post(path, {"invite": invite, "credential": json.dumps(credential)})
