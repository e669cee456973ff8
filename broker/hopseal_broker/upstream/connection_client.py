"""The OAuth client for a connection: a third-party service at which users have accounts."""

import contextlib
import json
import re
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import parse_qsl, urlencode

import httpx
from authlib.oauth2 import ClientAuth
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri
from authlib.oauth2.rfc7636 import create_s256_code_challenge

from hopseal.http.responses import FetchError
from hopseal.wire.display_text import validate_display_text
from hopseal_broker.rules.account_scopes import MARKERS, SHARED_TOKEN, UNSTATED_SCOPE, format_scope
from hopseal_broker.rules.policy import Connection
from hopseal_broker.rules.vendors import select_vendor
from hopseal_broker.upstream import token_request
from hopseal_broker.upstream.oidc_client import RequestSecrets

_NON_RESOURCE_SCOPES = frozenset({"offline_access", "openid"})  # These grant no access to resources.
_TOKEN_MEMBERS = frozenset({"instance_url", "api_domain"})  # An allowlist: other members may be credentials.
_MAX_MEMBER_LENGTH = 2048


@dataclass(frozen=True, slots=True, repr=False)
class Tokens:
    access_token: str
    refresh_token: str | None
    scopes: frozenset[str]  # Every scope that the access token may carry, including markers.
    expires_in: int | None
    members: Mapping[str, str]

    @property
    def scope(self) -> str:
        return format_scope(self.scopes)


class UnusableTokenResponse(FetchError):
    """A token response with no usable access token. `refresh_token` is its rotated refresh token, if any."""

    def __init__(self, description: str, refresh_token: str | None) -> None:
        super().__init__(description)
        self.refresh_token = refresh_token


class ConnectionClient:
    """Its requests raise FetchError, or `token_request.GrantRejected` if the server rejects the grant."""

    def __init__(self, settings: Connection, http: httpx.AsyncClient, *, redirect_uri: str) -> None:
        self._settings = settings
        self._http = http
        self._redirect_uri = redirect_uri
        secret = settings.client_secret.get_secret_value() if settings.client_secret else None
        self._auth = ClientAuth(settings.client_id, secret, settings.auth_method if secret else "none")
        self.vendor = select_vendor(settings.vendor, settings.token_endpoint)

    def build_authorization_url(self, request: RequestSecrets, scopes: Set[str]) -> str:
        settings = self._settings
        vendor = self.vendor
        parameters = {**vendor.authorization_parameters, **settings.parameters}
        if vendor.scope_parameter:
            requested = sorted({*scopes, *settings.extra_scopes, *vendor.offline_scopes})
            parameters[vendor.scope_parameter] = vendor.scope_separator.join(requested)
        url: str = prepare_grant_uri(
            str(httpx.URL(settings.authorization_endpoint).copy_merge_params(parameters)),
            settings.client_id,
            "code",
            redirect_uri=self._redirect_uri,
            state=request.state,
            code_challenge=create_s256_code_challenge(request.verifier),
            code_challenge_method="S256",
        )
        return url

    async def exchange_code(self, code: str, request: RequestSecrets, requested: Set[str]) -> Tokens:
        form = {"code": code, "redirect_uri": self._redirect_uri, "code_verifier": request.verifier}
        response = await self._post(self._settings.token_endpoint, {"grant_type": "authorization_code", **form})
        if member := self.vendor.user_token_member:  # The top-level token is then the app's own.
            if not isinstance(response.get(member), dict):
                raise FetchError(f"{self._settings.token_endpoint} sent no {member} object")
            response = response[member]
        tokens = self._parse_tokens(response, requested)
        return tokens if tokens.refresh_token else replace(tokens, scopes=tokens.scopes | {SHARED_TOKEN})

    async def refresh(self, refresh_token: str, *, requested: Set[str], granted: Set[str]) -> Tokens:
        url = self._settings.token_endpoint
        form = {"grant_type": "refresh_token", "refresh_token": refresh_token}
        if self.vendor.downscopes_on_refresh:
            scope = format_scope({*requested, *self.vendor.offline_scopes})
            try:
                return self._parse_tokens(await self._post(url, {**form, "scope": scope}), granted)
            except token_request.GrantRejected as error:
                if error.args != ("invalid_scope",):
                    raise
            except token_request.ErrorResponse as error:
                if error.code != "invalid_request":  # The response of a server that accepts no scope parameter.
                    raise
        return self._parse_tokens(await self._post(url, form), granted)

    async def revoke(self, token: str, type_hint: str = "refresh_token") -> None:
        """RFC 7009, best effort: the broker deletes the token whatever the response."""
        if url := self._settings.revocation_endpoint:
            with contextlib.suppress(FetchError, token_request.GrantRejected):
                await self._post(url, {"token": token, "token_type_hint": type_hint})

    def _parse_tokens(self, response: Mapping[str, Any], granted: Set[str]) -> Tokens:
        access_token = response.get("access_token")
        refresh_token = response.get("refresh_token")
        if not isinstance(refresh_token, str) or not refresh_token:
            refresh_token = None
        try:
            scopes = self._parse_scopes(response.get("scope"), granted)
            if not isinstance(access_token, str) or not access_token:
                raise ValueError("it has no access_token")
        except ValueError as error:
            description = f"{self._settings.token_endpoint} sent an unusable response: {error}"
            raise UnusableTokenResponse(description, refresh_token) from None
        lifetime = str(response.get("expires_in"))  # Some servers send the number as a string.
        members = {}
        for name in _TOKEN_MEMBERS | self.vendor.token_members | self._settings.token_members:
            value = response.get(name)
            if isinstance(value, str) and len(value) <= _MAX_MEMBER_LENGTH and value.isprintable():
                members[name] = value
        expires_in = int(lifetime) if re.fullmatch(r"[1-9][0-9]{0,11}", lifetime) else None
        return Tokens(access_token, refresh_token, scopes, expires_in, members)

    def _parse_scopes(self, scope: object, granted: Set[str]) -> frozenset[str]:
        """Returns the scopes in the response's `scope`, using the config's name for each that has an alias."""
        configured = self._settings.scopes.keys()
        normalize = self.vendor.normalize_scope
        if scope is None or (isinstance(scope, str) and not scope.replace(",", " ").strip()):
            # RFC 6749 §5.1 lets this mean the requested scope, but a server that ignores scopes also sends none.
            scopes = {*granted, *configured, *self._settings.extra_scopes, UNSTATED_SCOPE}
        else:
            returned_scopes = {*validate_display_text(scope, "scope", limit=2000).replace(",", " ").split()} - MARKERS
            returned_names = {normalize(name) for name in returned_scopes}
            scopes = {name for name in configured if normalize(name) in returned_names}
            matched_names = {normalize(name) for name in scopes}
            scopes |= {name for name in returned_scopes if normalize(name) not in matched_names}
        return frozenset(scopes - (_NON_RESOURCE_SCOPES | self.vendor.offline_scopes).difference(configured))

    async def _post(self, url: str, form: dict[str, str]) -> dict[str, Any]:
        url, headers, body = self._auth.prepare("POST", url, {}, urlencode(form))
        headers = {**headers, **self.vendor.headers}
        if self.vendor.uses_json_body:
            headers["Content-Type"] = "application/json"
            body = json.dumps(dict(parse_qsl(body)))
        return await token_request.post_token_request(
            self._http, url, headers=headers, form=body, invalid_grant_errors=self.vendor.invalid_grant_errors
        )
