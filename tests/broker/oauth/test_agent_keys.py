"""Agents' keys at a `jwks_uri`."""

import httpx
import pytest
import tomlkit
from joserfc.jwk import ECKey, OKPKey, RSAKey

from hopseal.http.ssrf import PublicTransport
from tests.support.oauth_client import assert_oauth_error, assert_success


async def set_jwks_uri(broker, url):
    async with broker.stopped():
        values = tomlkit.parse(broker.config_file.read_text())
        del values["agents"]["mallory"]["jwks_file"]
        values["agents"]["mallory"]["jwks_uri"] = url
        broker.config_file.write_text(tomlkit.dumps(values))


def send_signed_request(oauth, key, **header):
    assertion = oauth.build_assertion("mallory", key=key, header={"kid": key.kid, **header})
    return oauth.revoke("mallory", "anything", client_assertion=assertion)


async def test_several_keys_of_any_kind_work_and_rotate(oauth, broker, provider, advance_clock):
    await set_jwks_uri(broker, f"{provider.issuer}/jwks")
    old_key, rsa_key = ECKey.generate_key(auto_kid=True), RSAKey.generate_key(2048, auto_kid=True)
    provider.keys = [old_key, rsa_key]
    for key, algorithm in ((old_key, "ES256"), (rsa_key, "RS256"), (rsa_key, "PS256")):
        assert_success(await send_signed_request(oauth, key, alg=algorithm))
    provider.keys = [new_key := OKPKey.generate_key("Ed25519", auto_kid=True)]
    assert_success(await send_signed_request(oauth, new_key))
    advance_clock(301)
    assert_oauth_error(await send_signed_request(oauth, old_key), "invalid_client", "unknown key", 401)


@pytest.mark.parametrize("address", ["10.0.0.7", "127.0.0.1"])
async def test_nothing_is_sent_to_a_name_that_resolves_to_a_private_address(oauth, broker, address):
    async def resolve_host(_host):
        return [address]

    sent_requests = []
    await set_jwks_uri(broker, "https://mallory.test/jwks")
    broker.broker.snapshot.public_http = httpx.AsyncClient(
        transport=PublicTransport(resolve_host, httpx.MockTransport(sent_requests.append))
    )
    assert_oauth_error(await oauth.revoke("mallory", "anything"), "temporarily_unavailable", "jwks_uri", 503)
    assert sent_requests == []
