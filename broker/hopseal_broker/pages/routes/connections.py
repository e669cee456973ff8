"""Connects and removes a user's accounts at third-party services, as an OAuth client."""

import logging
import secrets
import time
from dataclasses import dataclass
from typing import Self

from fastapi import APIRouter, HTTPException, Response
from starlette.responses import JSONResponse

from hopseal.http.responses import FetchError
from hopseal.wire.authorization_details import Account
from hopseal_broker.errors import OAuthError, PageError, TemporarilyUnavailable
from hopseal_broker.pages import exception_handlers
from hopseal_broker.pages.authentication import cookies
from hopseal_broker.pages.authentication.encrypted_cookie import EncryptedCookie
from hopseal_broker.pages.context import CurrentSession, PageContext, PageContextDependency
from hopseal_broker.pages.routes.approvals import get_owned_approval
from hopseal_broker.rules.account_scopes import MARKERS, UNSTATED_SCOPE, format_scope
from hopseal_broker.rules.forms import Form
from hopseal_broker.rules.ids import generate_id
from hopseal_broker.store.models import ConnectionGrant, UserSession
from hopseal_broker.store.users import connection_grants
from hopseal_broker.store.users.challenges import Challenge
from hopseal_broker.upstream import stored_credentials
from hopseal_broker.upstream.oidc_client import RequestSecrets
from hopseal_broker.upstream.token_request import GrantRejected, sanitize_error_code

log = logging.getLogger(__name__)

router = APIRouter()


@dataclass(frozen=True, slots=True)
class ConnectionAttempt:
    request_secrets: RequestSecrets
    approval_id: str
    scopes: list[str]
    expires_at: int

    @classmethod
    def from_fields(cls, secret_fields: list[str], approval_id: str, scopes: list[str], expires_at: int) -> Self:
        return cls(RequestSecrets(*secret_fields), approval_id, scopes, expires_at)


_ATTEMPT_COOKIE = EncryptedCookie(cookies.ATTEMPT, ConnectionAttempt.from_fields)


@router.post("/approvals/{approval_id}/connect")
async def begin_connection(page_context: PageContextDependency, session: CurrentSession, approval_id: str) -> Response:
    approval = await get_owned_approval(page_context, session, approval_id)
    account = approval.requested_details
    if not isinstance(account, Account) or account.connection not in page_context.config.connections:
        raise HTTPException(404)
    name = account.connection
    scopes = set(account.scope.split())
    # The new grant replaces the existing one, so it must include that grant's scopes.
    if existing_grant := await page_context.store.read(connection_grants.get_grant, session.principal, name):
        scopes |= set(existing_grant.scope.split()) & page_context.config.connections[name].scopes.keys()
    attempt = ConnectionAttempt(RequestSecrets(), approval.id, sorted(scopes), _ATTEMPT_COOKIE.compute_expiry())
    client = page_context.broker.create_connection_client(name)
    response = JSONResponse({"url": client.build_authorization_url(attempt.request_secrets, scopes)})
    _ATTEMPT_COOKIE.set(page_context, response, _build_cookie_purpose(name, session), attempt)
    return response


@router.get("/connections/{name}/callback")
async def handle_callback(page_context: PageContextDependency, session: CurrentSession, name: str) -> Response:
    parameters = Form(page_context.request.scope["query_string"])
    now = time.time()
    attempt = _ATTEMPT_COOKIE.read(page_context, _build_cookie_purpose(name, session))
    if attempt is None:
        raise PageError("stale_connection", "This browser is not connecting that account. Open the request again.")
    return_path = f"/approvals/{attempt.approval_id}"
    state = Challenge(attempt.request_secrets.state, attempt.expires_at)
    try:
        has_matching_state = secrets.compare_digest(parameters.get("state", "").encode(), state.value.encode())
        if now >= attempt.expires_at or not has_matching_state:
            raise PageError("stale_connection", "This is not the answer to what this browser began last. Try again.")
        grant = await _exchange_code_for_grant(page_context, name, session, parameters, attempt)
        await page_context.store.write(connection_grants.save_grant, grant, session, state=state, now=now)
    except OAuthError as oauth_error:
        return exception_handlers.build_error_response(page_context.request, oauth_error, return_path=return_path)
    response = page_context.redirect(return_path)
    _ATTEMPT_COOKIE.clear(page_context, response)
    return response


@router.post("/connections/{name}/remove")
async def remove_connection(page_context: PageContextDependency, session: CurrentSession, name: str) -> Response:
    # `name` is unvalidated, so it is compared here and never sent to the database.
    for grant in await page_context.store.read(connection_grants.list_grants, session.principal):
        if grant.connection != name:
            continue
        await page_context.store.write(connection_grants.remove_grant, grant, now=time.time())
        if name in page_context.config.connections and grant.scope:
            plaintext = page_context.broker.vault.decrypt(grant.purpose, grant.sealed)
            client = page_context.broker.create_connection_client(name)
            await client.revoke(*stored_credentials.decode_revocable_token(grant, plaintext))
    return page_context.redirect("/account")


def _build_cookie_purpose(name: str, session: UserSession) -> str:
    return f"connecting {name} for {session.principal}"


async def _exchange_code_for_grant(
    page_context: PageContext, name: str, session: UserSession, parameters: Form, attempt: ConnectionAttempt
) -> ConnectionGrant:
    if name not in page_context.config.connections or "code" not in parameters:
        log.warning(
            "Connecting %s failed: the callback has no code, and %s.",
            name,
            sanitize_error_code(parameters.get("error")),
        )
        raise PageError("not_connected", "The account was not connected, because access to it was not given.")
    requested_scopes = set(attempt.scopes)
    client = page_context.broker.create_connection_client(name)
    try:
        tokens = await client.exchange_code(parameters["code"], attempt.request_secrets, requested_scopes)
    except GrantRejected as error:
        log.warning("Connecting %s failed: the token endpoint responded with %s.", name, error)
        raise PageError(
            "not_connected", "The account was not connected: its code was used or too old. Try again."
        ) from None
    except FetchError as error:
        log.warning("Connecting %s failed: the token request failed: %a", name, str(error))
        description = "Hopseal cannot work with that service just now. Try again, or tell whoever runs this one."
        raise TemporarilyUnavailable(description) from None
    if missing_scopes := requested_scopes - tokens.scopes:
        log.warning(
            "Connecting %s failed: the token lacks %a, and has %a.", name, format_scope(missing_scopes), tokens.scope
        )
        raise PageError("not_connected", "The account was not connected, because only a part of the access was given.")
    if tokens.refresh_token is None:
        log.warning("%s issued no refresh_token, so approvals share one access token; see its extra_scopes.", name)
    # An unstated scope is an upper bound. Only the requested scopes are known to be granted, if scopes apply at all.
    is_upper_bound = UNSTATED_SCOPE in tokens.scopes and client.vendor.scope_parameter is not None
    can_downscope = client.vendor.downscopes_on_refresh and not tokens.scopes & MARKERS
    now = time.time()
    grant = ConnectionGrant(
        principal=session.principal,
        connection=name,
        id=generate_id(now),
        sealed="",
        scope=format_scope(requested_scopes if is_upper_bound else tokens.scopes - MARKERS),
        wider_scope=None if can_downscope else tokens.scope,
        connected_at=int(now),
    )
    grant.sealed = page_context.broker.vault.encrypt(
        grant.purpose, stored_credentials.encode_credential(tokens, now=now)
    )
    return grant
