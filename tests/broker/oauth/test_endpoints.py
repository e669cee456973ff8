"""Behaviour common to all endpoints: discovery, form handling and limits."""

import pytest
from authlib.oauth2.rfc8414 import AuthorizationServerMetadata

from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.signing import decode_claims

FORM = {"Content-Type": "application/x-www-form-urlencoded"}


@pytest.mark.parametrize("name", ["oauth-authorization-server", "openid-configuration"])
async def test_metadata_is_valid_and_names_the_issuer_byte_for_byte(oauth, broker, name):
    metadata = assert_success(await oauth.get(f"{broker.issuer}/.well-known/{name}", headers={"Host": "other.test"}))
    AuthorizationServerMetadata(metadata).validate()
    assert (
        metadata["issuer"] == decode_claims(assert_success(await oauth.start())["access_token"])["iss"] == broker.issuer
    )
    assert not broker.issuer.endswith("/")
    (key,) = assert_success(await oauth.get(metadata["jwks_uri"]))["keys"]
    assert key.keys() == {"kty", "crv", "x", "y", "kid", "alg", "use"}


@pytest.mark.broker(issuer_path="/svc")
async def test_issuer_with_a_path_serves_metadata_at_both_locations(oauth, broker):
    for path in ("/.well-known/oauth-authorization-server/svc", "/svc/.well-known/openid-configuration"):
        assert (
            assert_success(await oauth.get(f"http://localhost:{broker.port}{path}"))["token_endpoint"]
            == f"{broker.issuer}/token"
        )


@pytest.mark.both_databases
async def test_broker_is_ready(oauth, broker):
    assert assert_success(await oauth.get(f"{broker.issuer}/health/ready")) == {"status": "ready"}


async def test_malformed_request_gets_an_oauth_error(oauth, broker):
    url = f"{broker.issuer}/token"
    assert_oauth_error(await oauth.get(url), "invalid_request", "Use POST", 405)
    assert_oauth_error(await oauth.post(url, json={}), "invalid_request", "x-www-form-urlencoded")
    assert_oauth_error(await oauth.post(url, content=b"a=%ff", headers=FORM), "invalid_request", "UTF-8")
    assert_oauth_error(await oauth.post(url, content=b"a=1&a=2", headers=FORM), "invalid_request", "more than once")
    assert_oauth_error(
        await oauth.post(url, content=b"a=" + b"x" * 70_000, headers=FORM), "invalid_request", "larger than", 413
    )
    assert_oauth_error(await oauth.call("app", "/token"), "invalid_request", "grant_type is missing")
    assert_oauth_error(
        await oauth.call("app", "/token", grant_type="password"), "unsupported_grant_type", "must be one of"
    )


async def test_client_text_is_escaped_in_error_description(oauth):
    description = assert_oauth_error(await oauth.start(target='"\\\n\x1b[2Jé' * 50), "invalid_target", "may not call")
    assert all(" " <= character <= "~" and character not in '"\\' for character in description["error_description"])
