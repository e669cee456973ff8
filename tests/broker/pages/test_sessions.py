from dataclasses import replace

import httpx
import pytest

from hopseal_broker.store.users import sessions
from tests.broker.pages.support import expect_rejection, sign_options


async def test_sign_out_and_sign_in_invalidate_the_previous_session(alice, anonymous_client):
    for replace_session in (alice.sign_in, alice.sign_out):
        anonymous_client.http.cookies = httpx.Cookies(alice.http.cookies)
        assert await anonymous_client.inbox() == []
        await replace_session()
        with expect_rejection("signed_out", "sign in", 200):
            await anonymous_client.inbox()
    await alice.sign_in()
    assert await alice.inbox() == []


async def test_challenge_and_session_expire(alice, advance_clock):
    assertion_form = sign_options(alice, (await alice.post("/sign-in/options")).json())
    cookie = {"Cookie": "; ".join(f"{name}={value}" for name, value in alice.http.cookies.items())}
    alice.http.headers.update(cookie)  # A browser that keeps its cookies for too long.
    advance_clock(300)
    with expect_rejection("stale_challenge", "too long"):
        await alice.post("/sign-in", assertion_form)
    assert await alice.inbox() == []
    advance_clock(sessions.SESSION_SECONDS)
    with expect_rejection("signed_out", "sign in", 200):
        await alice.inbox()


async def test_invalid_assertion_creates_no_session(alice, anonymous_client):
    for change, reason in [
        ({"credential_id": b"unknown"}, "not registered here"),
        ({"key": anonymous_client.passkey.key}, "signature"),
        ({"user_verified": False}, "not verified"),
        ({"user_handle": None}, "user handle"),
        ({"user_handle": "Ym9i"}, "user handle"),
    ]:
        anonymous_client.passkey = replace(alice.passkey, **change)
        with expect_rejection("passkey_refused", reason):
            await anonymous_client.sign_in()
        assert "hopseal-sign-in" not in anonymous_client.http.cookies


@pytest.mark.both_databases
async def test_assertion_is_single_use_and_bound_to_the_browser(alice, anonymous_client):
    assertion_form = sign_options(alice, (await alice.post("/sign-in/options")).json())
    with expect_rejection("stale_challenge", "did not start"):
        await anonymous_client.post("/sign-in", assertion_form)
    anonymous_client.http.cookies = httpx.Cookies(alice.http.cookies)
    await alice.post("/sign-in", assertion_form)
    with expect_rejection("stale_challenge", "already answered"):
        await anonymous_client.post("/sign-in", assertion_form)


async def test_nonzero_sign_count_must_increase(alice):
    alice.passkey.sign_count = 5
    await alice.sign_in()
    for alice.passkey.sign_count in (5, 4, 0):
        with expect_rejection("passkey_refused", "counter did not rise"):
            await alice.sign_in()


async def test_sign_out_redirects_only_to_broker_pages(broker, anonymous_client):
    for return_path, path in [
        ("/approvals/0a", "/approvals/0a"),
        ("/authorize?client_id=app", "/authorize?client_id=app"),
        ("//other.test", "/inbox"),
        ("https://other.test", "/inbox"),
        ("/authorize?a\r\nSet-Cookie: a=b", "/inbox"),
    ]:
        assert (await anonymous_client.post("/sign-out", {"back": return_path})).headers[
            "location"
        ] == broker.issuer + path
