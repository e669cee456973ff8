"""Pushed authorization requests (RFC 9126)."""

from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from joserfc.jwk import ECKey

from hopseal_broker.testing.person import PageRequestRejected
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.sample_config import BOOK
from tests.support.signing import OMIT


async def push_request(oauth, **form):
    return await oauth.call("app", "/par", **dict(parse_qsl(urlsplit(oauth.build_authorize_url()).query)) | form)


def build_consent_url(oauth, push_response, **extra):
    assert push_response.status_code == 201, push_response.text
    query = {"client_id": "app", "request_uri": push_response.json()["request_uri"], **extra}
    return oauth.broker.config.url(f"/authorize?{urlencode(query)}")


@pytest.mark.both_databases
async def test_pushed_parameters_override_the_query_and_are_single_use(oauth, alice):
    url = build_consent_url(oauth, await push_request(oauth, scope=BOOK), scope="payments:charge", state="another")
    await alice.open(url)
    redirect = await alice.allow(url)
    assert "state=the-state" in redirect
    assert assert_success(await oauth.exchange_code(redirect))["scope"] == BOOK
    with pytest.raises(PageRequestRejected, match="already allowed"):
        await alice.allow(url)


async def test_request_uri_is_bound_to_its_client_and_expires(oauth, alice, advance_clock):
    push_response = await push_request(oauth)
    with pytest.raises(PageRequestRejected, match="another app"):
        await alice.allow(build_consent_url(oauth, push_response, client_id="mallory"))
    advance_clock(600)
    with pytest.raises(PageRequestRejected, match="expired"):
        await alice.allow(build_consent_url(oauth, push_response))


async def test_proof_at_the_push_binds_the_code(oauth, alice):
    redirect = await alice.allow(build_consent_url(oauth, await push_request(oauth)))
    other = oauth.build_proof("app", key=ECKey.generate_key())
    assert_oauth_error(await oauth.exchange_code(redirect, proof=other), "invalid_grant", "dpop_jkt")
    assert_success(await oauth.exchange_code(redirect))


@pytest.mark.parametrize(
    ("form", "error", "expected_message"),
    [
        ({"redirect_uri": "https://evil.test/"}, "invalid_request", "redirect_uris"),
        ({"code_challenge": OMIT}, "invalid_request", "PKCE"),
        ({"request_uri": "urn:x"}, "invalid_request", "no request_uri"),
        ({"scope": "mail:send"}, "invalid_scope", "mail:send"),
        ({"dpop_jkt": "x" * 43}, "invalid_dpop_proof", "dpop_jkt"),
    ],
)
async def test_push_with_one_defect_is_rejected(oauth, form, error, expected_message):
    assert_oauth_error(await push_request(oauth, **form), error, expected_message)
