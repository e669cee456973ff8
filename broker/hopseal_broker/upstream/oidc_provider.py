"""An OpenID provider's metadata and keys, and the verification of its tokens."""

from collections.abc import Collection, Mapping
from typing import Any

import httpx

from hopseal.http.client_factory import select_client
from hopseal.http.jwks_cache import RemoteKeySet
from hopseal.http.responses import FetchError, fetch_json
from hopseal.wire import jose
from hopseal.wire.jose import Claims, InvalidToken
from hopseal_broker import config
from hopseal_broker.rules import principals
from hopseal_broker.upstream import provider_quirks


class OidcProvider:
    def __init__(
        self,
        name: str,
        settings: config.Provider,
        *,
        http: httpx.AsyncClient,
        public_http: httpx.AsyncClient,
        private_hosts: Collection[str] = (),
    ) -> None:
        self.name = name
        self.settings = settings
        self._http = http
        self._public_http = public_http
        self._private_hosts = private_hosts
        self._keys = RemoteKeySet(self._fetch_keys)

    async def discover(self) -> Mapping[str, Any]:
        """Fetches the provider's metadata. Raises FetchError if that fails or its `issuer` differs from the config."""
        issuer = self.settings.issuer
        metadata = await fetch_json(self._http, f"{issuer.rstrip('/')}/.well-known/openid-configuration")
        if metadata.get("issuer") != issuer:  # OpenID Connect Discovery §4.3
            hint = "must match it exactly"
            if metadata.get("issuer") in (f"{issuer}/", issuer.rstrip("/")):
                hint = "must lose its final slash" if issuer.endswith("/") else "must end in a slash"
            raise FetchError(f"its metadata names another issuer; providers.{self.name}.issuer {hint}")
        return metadata

    def get_http_client(self, url: str) -> httpx.AsyncClient:
        """Returns the unrestricted client for the issuer's origin and `private_hosts`, and otherwise the public one."""
        return select_client(url, self._private_hosts, self._http, self._public_http, issuer=self.settings.issuer)

    async def _fetch_keys(self) -> dict[str, Any]:
        url = (await self.discover()).get("jwks_uri")
        if not isinstance(url, str):
            raise FetchError("its metadata has no jwks_uri")
        return await fetch_json(self.get_http_client(url), url)

    def is_issuer(self, iss: object) -> bool:
        """Returns True if the claim `iss` names this provider."""
        return iss in provider_quirks.list_issuer_aliases(self.settings.issuer)

    async def verify(self, token: str, *, audience: str, now: float) -> Claims:
        """Returns the claims of an ID token or JWT access token.

        Raises:
            InvalidToken: This provider did not issue `token` for a user and `audience`, or it is not valid at `now`.
            FetchError: The provider's keys are unavailable.
        """
        claims = await self._keys.verify(token)
        if not self.is_issuer(claims.get("iss")):
            raise InvalidToken("is from another issuer")
        header = jose.parse_unverified_header(token)
        provider_quirks.require_id_or_access_token(header, claims)
        audiences = claims.get("aud")
        if audience not in (audiences if isinstance(audiences, list) else [audiences]):
            raise InvalidToken(f"does not have the audience {audience!a}")
        # OpenID Connect Core §3.1.3.7. An access token's azp is its client, which may differ from its audience.
        has_other_party = audiences not in (audience, [audience]) and claims.get("azp", audience) != audience
        is_access_token = "scope" in claims or provider_quirks.is_marked_as_access_token(header, claims)
        if has_other_party and not is_access_token:
            raise InvalidToken("has several audiences, and another client as its authorised party (azp)")
        jose.require_current(claims, now=now)
        provider_quirks.require_user_token(claims, self.settings.subject_claim)
        return claims

    def get_issue_time_bounds(self, claims: Claims, *, now: float) -> tuple[int, int]:
        """Returns the earliest and the latest time at which the token is taken to have been issued."""
        authenticated_at = jose.get_time_claim(claims, "auth_time") if "auth_time" in claims else 0
        if authenticated_at - now > jose.CLOCK_LEAD:
            raise InvalidToken("has auth_time in the future; check the clocks")
        if "iat" not in claims:
            return authenticated_at, authenticated_at
        backdate_seconds = self.settings.iat_backdate_seconds
        if backdate_seconds is None:
            backdate_seconds = provider_quirks.get_iat_backdate(self.settings.issuer)
        claimed_iat = jose.get_time_claim(claims, "iat")
        corrected_iat = claimed_iat + backdate_seconds
        # A corrected time in the future shows that this token's iat was not backdated.
        earliest = corrected_iat if corrected_iat - now <= jose.CLOCK_LEAD else claimed_iat
        return max(earliest, authenticated_at), max(corrected_iat, authenticated_at)

    def derive_principal(self, claims: Claims) -> str:
        subject = jose.get_text_claim(claims, self.settings.subject_claim, limit=255)
        try:  # The principal must be one that the operator's commands accept.
            return principals.parse_user_principal(f"{self.name}|{subject}", [self.name])
        except ValueError as error:
            raise InvalidToken(f"has an unusable {self.settings.subject_claim}: {error}") from None
