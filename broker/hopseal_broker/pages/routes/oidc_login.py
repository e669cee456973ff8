"""Signs a user in through an OpenID provider, with the authorization code flow."""

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from fastapi import APIRouter, HTTPException, Response
from starlette.responses import JSONResponse

from hopseal.http.responses import FetchError
from hopseal_broker.broker import Broker
from hopseal_broker.errors import OAuthError, PageError, TemporarilyUnavailable
from hopseal_broker.pages import exception_handlers
from hopseal_broker.pages.authentication import cookies
from hopseal_broker.pages.authentication.encrypted_cookie import EncryptedCookie
from hopseal_broker.pages.context import PageContext, PageContextDependency
from hopseal_broker.pages.return_urls import sanitize_return_path
from hopseal_broker.rules.forms import Form
from hopseal_broker.store.users import authentication, enrolment
from hopseal_broker.store.users.challenges import Challenge
from hopseal_broker.upstream.oidc_client import OidcClient, RequestSecrets

log = logging.getLogger(__name__)

router = APIRouter(prefix="/providers/{name}")

# Leaves the user at least 180 seconds to create a passkey.
MAX_AGE_SECONDS = enrolment.MAX_AUTHENTICATION_AGE_SECONDS - 180
MAX_RETURN_PATH_LENGTH = 2600  # The encrypted attempt must fit a 4096-byte cookie (RFC 6265 §6.1).


@dataclass(frozen=True, slots=True)
class LoginAttempt:
    request_secrets: RequestSecrets
    return_path: str
    expires_at: int

    @classmethod
    def from_fields(cls, secret_fields: list[str], return_path: str, expires_at: int) -> Self:
        return cls(RequestSecrets(*secret_fields), return_path, expires_at)


_ATTEMPT_COOKIE = EncryptedCookie(cookies.ATTEMPT, LoginAttempt.from_fields)


def create_oidc_clients(broker: Broker) -> dict[str, OidcClient]:
    """Gives each provider its own redirect URI, to prevent mix-up attacks (RFC 9700 §4.4.2.2)."""
    return {
        name: OidcClient(provider, client_id=client_id, redirect_uri=broker.config.url(f"/providers/{name}/callback"))
        for name, provider in broker.providers.items()
        if (client_id := provider.settings.client_id)
    }


@router.post("/sign-in")
async def begin_login(page_context: PageContextDependency, name: str) -> Response:
    """Returns the authorization URL for the page's script. A redirect would violate the CSP's form-action."""
    client = _get_oidc_client(page_context, name)
    form = await page_context.read_form()
    return_path = sanitize_return_path(form.get("back", ""))
    attempt = LoginAttempt(RequestSecrets(), return_path, _ATTEMPT_COOKIE.compute_expiry())
    if len(attempt.return_path) > MAX_RETURN_PATH_LENGTH:
        description = "The app's link is too long to come back to. Its developer can shorten it, or push the request."
        raise PageError("link_too_long", description)
    max_age = 0 if "again" in form else MAX_AGE_SECONDS
    with _translate_provider_errors(client):
        url = await client.build_authorization_url(attempt.request_secrets, max_age=max_age)
    response = JSONResponse({"url": url})
    _ATTEMPT_COOKIE.set(page_context, response, _build_cookie_purpose(client), attempt)
    return response


@router.get("/callback")
async def handle_callback(page_context: PageContextDependency, name: str) -> Response:
    client = _get_oidc_client(page_context, name)
    parameters = Form(page_context.request.scope["query_string"])
    attempt = _read_login_attempt(page_context, client)
    try:
        _require_matching_response(attempt, parameters)
        with _translate_provider_errors(client):
            identity = await client.resolve_identity(parameters, attempt.request_secrets)
        state = Challenge(attempt.request_secrets.state, attempt.expires_at)
        secret = await page_context.store.write(authentication.sign_in_with_provider, identity, state, now=time.time())
    except OAuthError as oauth_error:
        return exception_handlers.build_error_response(
            page_context.request, oauth_error, return_path=attempt.return_path
        )
    response = await page_context.sessions.start_session(secret, page_context.redirect(attempt.return_path))
    _ATTEMPT_COOKIE.clear(page_context, response)
    return response


def _get_oidc_client(page_context: PageContext, name: str) -> OidcClient:
    if name not in page_context.oidc_clients:
        raise HTTPException(404)
    return page_context.oidc_clients[name]


def _build_cookie_purpose(client: OidcClient) -> str:
    return f"sign-in at {client.name}"


def _read_login_attempt(page_context: PageContext, client: OidcClient) -> LoginAttempt:
    """Returns the browser's latest attempt. Raises PageError if there is none for `client`."""
    attempt = _ATTEMPT_COOKIE.read(page_context, _build_cookie_purpose(client))
    if attempt is None:
        description = (
            f"This browser has no sign-in under way at {client.label}. Check that it accepts cookies, and try again."
        )
        raise PageError("stale_sign_in", description)
    return attempt


def _require_matching_response(attempt: LoginAttempt, parameters: Form) -> None:
    if not secrets.compare_digest(parameters.get("state", "").encode(), attempt.request_secrets.state.encode()):
        raise PageError(
            "stale_sign_in", "This is not the answer to the sign-in that this browser began last. Try again."
        )
    if time.time() >= attempt.expires_at:
        raise PageError("stale_sign_in", "Signing in took too long. Try again.")


@contextmanager
def _translate_provider_errors(client: OidcClient) -> Iterator[None]:
    """Logs a FetchError and raises a generic error, because the original may name internal hosts."""
    try:
        yield
    except FetchError as error:
        log.warning("Sign-in at the provider %s failed: %a", client.name, str(error))
        description = f"Hopseal cannot work with {client.label} just now. Try again, or tell whoever runs this service."
        raise TemporarilyUnavailable(description) from None
