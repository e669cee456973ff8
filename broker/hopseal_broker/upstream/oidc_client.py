"""The OpenID Connect relying party: the authorization code flow of Core §3.1, with PKCE."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from authlib.oauth2 import ClientAuth
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri, prepare_token_request
from authlib.oauth2.rfc7636 import create_s256_code_challenge

from hopseal.http.responses import FetchError
from hopseal.wire import jose, urls
from hopseal.wire.display_text import validate_display_text
from hopseal.wire.jose import Claims, InvalidToken
from hopseal_broker.errors import OAuthError, PageError
from hopseal_broker.store.users.users import Identity
from hopseal_broker.upstream import provider_quirks, token_request
from hopseal_broker.upstream.oidc_provider import OidcProvider

log = logging.getLogger(__name__)

METADATA_CACHE_SECONDS = 300
METADATA_RETRY_SECONDS = 2

_generate_random_value = partial(secrets.token_urlsafe, 32)


@dataclass(frozen=True, slots=True, repr=False)
class RequestSecrets:
    """The random values that bind an authorization response to its request."""

    state: str = field(default_factory=_generate_random_value)
    nonce: str = field(default_factory=_generate_random_value)
    verifier: str = field(default_factory=_generate_random_value)


class OidcClient:
    """Its methods raise FetchError if the provider is unavailable or misconfigured, and PageError if sign-in fails."""

    def __init__(self, provider: OidcProvider, *, client_id: str, redirect_uri: str) -> None:
        self.name = provider.name
        self.label = provider.settings.name or provider.name
        self._provider = provider
        self._client_id = client_id
        self._redirect_uri = redirect_uri
        self._cached_metadata: Mapping[str, Any] | str = ""  # The metadata, or the last fetch's error message.
        self._cache_expires_at = -math.inf
        self._lock = asyncio.Lock()

    async def build_authorization_url(self, request: RequestSecrets, *, max_age: int) -> str:
        url: str = prepare_grant_uri(
            _get_endpoint(await self._get_metadata(), "authorization_endpoint"),
            self._client_id,
            "code",
            redirect_uri=self._redirect_uri,
            scope="openid profile email",
            state=request.state,
            nonce=request.nonce,
            code_challenge=create_s256_code_challenge(request.verifier),
            code_challenge_method="S256",
            max_age=str(max_age),
        )
        return url

    async def resolve_identity(self, response: Mapping[str, str], request: RequestSecrets) -> Identity:
        """Returns the user who signed in. The caller must have checked `response["state"]` against `request`."""
        metadata = await self._get_metadata()
        issuer = self._provider.settings.issuer
        # RFC 9207 §2.4. It comes first, because another provider's code must not go to this one's token endpoint.
        requires_iss = metadata.get("authorization_response_iss_parameter_supported") is True
        if response.get("iss", None if requires_iss else issuer) != issuer:
            raise self._build_sign_in_error("its response does not name it as the issuer")
        if "error" in response:
            raise self._build_sign_in_error(f"it answered {token_request.sanitize_error_code(response['error'])}")
        if "code" not in response:
            raise self._build_sign_in_error("its response has no code")
        try:
            tokens = await self._exchange_code(metadata, response["code"], request)
            return await self._verify_identity(metadata, tokens, request)
        except InvalidToken as error:
            raise self._build_sign_in_error(f"its ID token {error.problem}") from None

    async def _get_metadata(self) -> Mapping[str, Any]:
        """Caches the metadata and fetch errors, because unauthenticated clients can start a sign-in."""
        async with self._lock:
            if time.time() >= self._cache_expires_at:
                try:
                    self._cached_metadata = await self._provider.discover()
                    cache_seconds = METADATA_CACHE_SECONDS
                except FetchError as error:
                    self._cached_metadata = str(error)
                    cache_seconds = METADATA_RETRY_SECONDS
                self._cache_expires_at = time.time() + cache_seconds
        if isinstance(self._cached_metadata, str):
            raise FetchError(self._cached_metadata)
        return self._cached_metadata

    async def _exchange_code(self, metadata: Mapping[str, Any], code: str, request: RequestSecrets) -> dict[str, Any]:
        form = prepare_token_request(
            "authorization_code", code=code, redirect_uri=self._redirect_uri, code_verifier=request.verifier
        )
        url, headers, form = self._build_client_auth(metadata).prepare(
            "POST", _get_endpoint(metadata, "token_endpoint"), {}, form
        )
        try:
            tokens = await token_request.post_token_request(
                self._provider.get_http_client(url), url, headers=headers, form=form
            )
        except token_request.GrantRejected:
            raise self._build_sign_in_error("it did not accept its code, which may be used or too old") from None
        if not isinstance(tokens.get("id_token"), str):
            raise FetchError(f"{url} sent no id_token")
        return tokens

    def _build_client_auth(self, metadata: Mapping[str, Any]) -> ClientAuth:
        secret = self._provider.settings.client_secret
        if not secret:
            return ClientAuth(self._client_id, None, "none")
        supported_methods = metadata.get("token_endpoint_auth_methods_supported")
        # RFC 6749 §2.3.1 requires support for Basic, which is also the default in Discovery §3.
        method = "client_secret_basic"
        if (
            isinstance(supported_methods, list)
            and method not in supported_methods
            and "client_secret_post" in supported_methods
        ):
            method = "client_secret_post"
        return ClientAuth(self._client_id, secret.get_secret_value(), method)

    async def _verify_identity(
        self, metadata: Mapping[str, Any], tokens: Mapping[str, Any], request: RequestSecrets
    ) -> Identity:
        """Validates the ID token as in OpenID Connect Core §3.1.3.7, and returns its user."""
        now = time.time()
        token = tokens["id_token"]
        claims = await self._provider.verify(token, audience=self._client_id, now=now)
        if provider_quirks.is_marked_as_access_token(jose.parse_unverified_header(token), claims):
            raise InvalidToken("is an access token")
        is_sole_audience = claims["aud"] in (self._client_id, [self._client_id])
        if claims.get("azp", self._client_id if is_sole_audience else None) != self._client_id:
            raise InvalidToken("does not name the broker as its authorised party (azp)")
        if not secrets.compare_digest(jose.get_text_claim(claims, "nonce").encode(), request.nonce.encode()):
            raise InvalidToken("has the nonce of another sign-in")
        jose.get_time_claim(claims, "iat")
        authenticated_at = jose.get_time_claim(claims, "auth_time") if "auth_time" in claims else None
        if authenticated_at is not None and authenticated_at - now > jose.CLOCK_LEAD:
            raise InvalidToken("has auth_time in the future; check the clocks")
        principal = self._provider.derive_principal(claims)
        has_email = "email" in claims and "email_verified" in claims
        userinfo = {} if has_email and "name" in claims else await self._fetch_userinfo(metadata, tokens, claims)
        # An address and its email_verified must come from the same document.
        email_claims = claims if has_email else userinfo
        email = None
        if email_claims.get("email_verified") is True:
            email = _get_displayable_claim(email_claims, "email", limit=254)
        return Identity(
            principal=principal,
            name=_get_displayable_claim(claims if "name" in claims else userinfo, "name", limit=120),
            email=email,
            authenticated_at=authenticated_at,
            assume_fresh=self._provider.settings.assume_fresh_sign_in,
        )

    async def _fetch_userinfo(self, metadata: Mapping[str, Any], tokens: Mapping[str, Any], claims: Claims) -> Claims:
        """OpenID Connect Core §5.3. These claims are only displayed, so a failure does not prevent the sign-in."""
        access_token = tokens.get("access_token")
        if "userinfo_endpoint" not in metadata or not isinstance(access_token, str):
            return {}
        try:
            url = _get_endpoint(metadata, "userinfo_endpoint")
            headers = {"Authorization": f"Bearer {access_token}"}
            http = self._provider.get_http_client(url)
            response, userinfo = await token_request.send_request(http, "GET", url, headers=headers)
            if response.status_code != 200 or userinfo is None:
                raise FetchError(f"{url} responded with status {response.status_code} and no JSON claims")
            if "sub" not in userinfo or userinfo["sub"] != claims.get("sub"):  # §5.3.2
                raise FetchError(f"{url} sent a sub that differs from the ID token's")
        except FetchError as error:
            log.warning("UserInfo of the provider %s was not used: %a", self.name, str(error))
            return {}
        return userinfo

    def _build_sign_in_error(self, reason: str) -> OAuthError:
        return PageError("provider_refused", f"{self.label} did not sign you in: {reason}.")


def _get_endpoint(metadata: Mapping[str, Any], name: str) -> str:
    url = metadata.get(name)
    if not isinstance(url, str):
        raise FetchError(f"its metadata has no {name}")
    try:
        return urls.require_secure(url, name=f"its {name}")
    except ValueError as error:
        raise FetchError(str(error)) from None


def _get_displayable_claim(claims: Claims, name: str, *, limit: int) -> str | None:
    """Returns the claim `name`, or None if it is not valid display text. Users can often edit these claims."""
    try:
        return validate_display_text(claims.get(name), name, limit=limit).strip()
    except ValueError:
        return None
