"""Starting a chain from a provider's token, and the cache of the provider's keys."""

import asyncio
import time

import httpx
import pytest
from joserfc.jwk import ECKey, RSAKey

from hopseal.wire.jose import InvalidToken
from hopseal_broker import config
from hopseal_broker.upstream import OidcProvider
from tests.support.oauth_client import TOKEN_TYPE_PREFIX, assert_oauth_error, assert_success
from tests.support.sample_config import BOOK
from tests.support.signing import OMIT, decode_claims


async def test_id_token_or_an_access_token_starts_a_chain(oauth, provider):
    provider.keys.append(RSAKey.generate_key(2048, auto_kid=True))
    for kind, header in (("id_token", {}), ("jwt", {"typ": "JWT"}), ("access_token", {"typ": "at+jwt"})):
        token = provider.issue_token("248|x", header=header, aud=["other", "app-client"], email="alice@example.com")
        body = assert_success(await oauth.start(token, subject_token_type=TOKEN_TYPE_PREFIX + kind))
        assert decode_claims(body["access_token"])["sub"] == "corp|248|x"
    assert provider.jwks_fetches == 1


async def test_scopes_are_limited_to_the_originating_clients_edges(oauth):
    assert assert_success(await oauth.start(scope=BOOK))["scope"] == BOOK
    assert_oauth_error(await oauth.start(scope=f"{BOOK} mail:send"), "invalid_scope", "'mail:send'")


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"aud": "another-app"}, "audience 'app-client'"),
        ({"aud": "app-client-2"}, "audience 'app-client'"),
        ({"iss": "https://other.test"}, "starts_from"),
        ({"exp": 1}, "expired"),
        ({"exp": OMIT}, "needs exp"),
        ({"nbf": 2**39}, "nbf"),
        ({"sub": OMIT}, "needs sub"),
        ({"sub": "a\nb"}, "needs sub"),
        ({"sub": "alice "}, "unusable sub"),
        ({"aud": ["evil", "app-client"], "azp": "evil"}, "azp"),
        ({"preferred_username": "service-account-app"}, "not for a person"),
        ({"events": {}}, "neither an ID token"),
        ({"header": {"typ": "logout+jwt"}}, "neither an ID token"),
        ({"header": {"alg": "none"}}, "not signed with one of"),
        ({"cnf": {"jkt": "another"}}, "bound to another key"),
        ({"key": ECKey.generate_key(auto_kid=True)}, "unknown key"),
    ],
)
async def test_provider_token_with_one_defect_is_rejected(oauth, provider, change, expected_message):
    assert_oauth_error(await oauth.start(provider.issue_token(**change)), "invalid_request", expected_message)


async def test_provider_token_requires_starts_from(oauth):
    assert_oauth_error(
        await oauth.start(agent="mallory", target="payments"), "invalid_request", "agents.mallory.starts_from"
    )


async def test_new_key_costs_one_fetch_and_a_removed_one_is_dropped(oauth, provider, advance_clock):
    assert_success(await oauth.start())
    provider.keys.append(ECKey.generate_key(auto_kid=True))
    for response in await asyncio.gather(*(oauth.start() for _ in range(5))):
        assert_success(response)
    assert provider.jwks_fetches == 2
    removed = provider.keys.pop()
    advance_clock(301)
    assert_oauth_error(await oauth.start(provider.issue_token(key=removed)), "invalid_request", "unknown key")


async def test_unknown_key_ids_cost_at_most_one_fetch_per_cooldown(oauth, provider, time_machine):
    time_machine.move_to(1_900_000_000, tick=False)
    assert_success(await oauth.start())
    for index in range(100):
        assert_oauth_error(
            await oauth.start(provider.issue_token(header={"kid": str(index)})), "invalid_request", "unknown key"
        )
    assert provider.jwks_fetches == 2


async def test_cached_keys_outlast_an_outage_for_an_hour(oauth, provider, advance_clock):
    assert_success(await oauth.start())
    provider.status = 500
    advance_clock(301)
    assert_success(await oauth.start())
    advance_clock(3600)
    response = await oauth.start()
    assert_oauth_error(response, "temporarily_unavailable", "answered 500", 503)
    assert response.headers["Retry-After"]


async def test_metadata_must_name_the_configured_issuer(oauth, provider):
    provider.metadata["issuer"] += "/"
    assert_oauth_error(await oauth.start(), "temporarily_unavailable", "providers.corp.issuer", 503)


async def test_metadata_cannot_point_the_broker_at_another_local_origin(oauth, provider):
    provider.metadata["jwks_uri"] = f"http://localhost:{provider.server_port}/jwks"
    assert_oauth_error(await oauth.start(), "temporarily_unavailable", "not https", 503)
    assert provider.jwks_fetches == 0


def create_mock_provider(issuer, key_source, **settings):
    """Returns an `OidcProvider` for `issuer` whose mock transport serves the keys of `key_source`."""
    keys = [key.as_dict(private=False) | key_source.jwk_members for key in key_source.keys]
    document = {"issuer": issuer, "jwks_uri": f"{issuer.rstrip('/')}/jwks", "keys": keys}
    http = httpx.AsyncClient(transport=httpx.MockTransport(lambda _: httpx.Response(200, json=document)))
    return OidcProvider("p", config.Provider(issuer=issuer, **settings), http=http, public_http=http)


ENTRA, GOOGLE = "https://login.microsoftonline.com/tenant/v2.0", "https://accounts.google.com"
OKTA, AUTH0, KEYCLOAK = "https://okta.test/oauth2/default", "https://auth0.test/", "https://kc.test/realms/corp"
OKTA_ACCESS = {"jti": "AT.x", "cid": "0oa1", "uid": "alice"}


@pytest.mark.parametrize(
    ("issuer", "change", "expected_message"),
    [
        (GOOGLE, {"azp": "android-client"}, None),
        (GOOGLE, {"iss": "accounts.google.com"}, None),
        (GOOGLE, {"iss": [GOOGLE]}, "another issuer"),
        (GOOGLE, {"sub": "1077", "azp": "1077"}, "for itself"),
        (ENTRA, {"header": {"typ": "JWT", "x5t": "x"}, "idtyp": "user"}, None),
        (ENTRA, {"iss": "https://sts.windows.net/tenant/"}, "another issuer"),
        (ENTRA, {"iss": ENTRA.replace("tenant", "other")}, "another issuer"),
        (ENTRA, {"idtyp": "app"}, "for itself"),
        (AUTH0, {"header": {"typ": "application/at+jwt"}, "aud": ["app-client", f"{AUTH0}userinfo"]}, None),
        (AUTH0, {"iss": "https://auth0.test"}, "another issuer"),
        (AUTH0, {"iss": "auth0.test/"}, "another issuer"),
        (AUTH0, {"sub": "abc@clients"}, "for itself"),
        (AUTH0, {"gty": "client-credentials"}, "for itself"),
        (OKTA, OKTA_ACCESS, None),
        (OKTA, OKTA_ACCESS | {"sub": "alice@example.com"}, "Okta login"),
        (OKTA, OKTA_ACCESS | {"uid": OMIT}, "for itself"),
        (OKTA, {"header": {"typ": "application/okta-internal-at+jwt"}}, "only Okta may read"),
        *[(KEYCLOAK, {"typ": typ}, None) for typ in ("ID", "Bearer", "DPoP")],
        *[(KEYCLOAK, {"typ": typ}, "neither") for typ in ("Refresh", "Offline", "Logout", "Serialized-ID", [])],
    ],
)
async def test_provider_quirks(provider, issuer, change, expected_message):
    oidc_provider = create_mock_provider(issuer, provider)
    verification = oidc_provider.verify(
        provider.issue_token(**{"iss": issuer} | change), audience="app-client", now=time.time()
    )
    if expected_message:
        with pytest.raises(InvalidToken, match=expected_message):
            await verification
    else:
        assert oidc_provider.derive_principal(await verification) == "p|alice"


async def test_rsa_key_needs_no_alg_and_its_certificate_is_ignored(provider):
    provider.keys = [RSAKey.generate_key(2048, auto_kid=True)]
    provider.jwk_members = {"use": "sig", "x5c": ["not read"], "x5t": "x", "issuer": ENTRA}
    oidc_provider, token = (
        create_mock_provider(ENTRA, provider, subject_claim="oid"),
        provider.issue_token(iss=ENTRA, oid="0a-1b"),
    )
    assert (
        oidc_provider.derive_principal(await oidc_provider.verify(token, audience="app-client", now=time.time()))
        == "p|0a-1b"
    )


async def test_opaque_access_token_is_rejected(oauth):
    assert_oauth_error(await oauth.start("ya29.opaque"), "invalid_request", "not a well-formed JWT")


@pytest.mark.parametrize(
    "claim", ["email", "Email", "preferred_username", "upn", "unique_name", "https://corp.test/claims/email", "tid"]
)
def test_reassignable_claim_is_rejected_as_subject_claim(tmp_path, claim):
    text = f'issuer = "https://b.test"\n[providers.corp]\nissuer = "https://id.test"\nsubject_claim = "{claim}"'
    with pytest.raises(config.ConfigError, match=r"providers\.corp\.subject_claim: must .* oid"):
        config.parse(text, tmp_path / "hopseal.toml")


@pytest.mark.broker(private_hosts=["localhost", "keys.internal"])
async def test_private_hosts_may_serve_provider_keys_only_over_https(broker, oauth, provider):
    provider.metadata["jwks_uri"] = f"http://localhost:{provider.server_port}/jwks"
    assert_success(await oauth.start())
    get_client_for_url = broker.broker.providers["corp"].get_http_client
    assert get_client_for_url("https://keys.internal/jwks") is broker.broker.http
    for url in ("http://keys.internal/jwks", "https://keys.internal@other.test/", "https://other.test/", "https://["):
        assert get_client_for_url(url) is broker.broker.public_http
