"""Converts exceptions to HTML error pages, or to JSON for the pages' scripts."""

from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import urlencode

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from hopseal_broker.errors import OAuthError, PageError, ServerError, TemporarilyUnavailable
from hopseal_broker.pages.authentication.sessions import SessionRequired
from hopseal_broker.pages.context import PageContext
from hopseal_broker.pages.return_urls import SESSION_ENDED_PARAMETER, find_parent_page, sanitize_return_path
from hopseal_broker.pages.security_headers import build_security_headers
from hopseal_broker.store.engine.database import DatabaseUnavailable
from hopseal_broker.store.users.sessions import build_signed_out_error

_TITLES = {404: "Nothing here", 409: "Too late for that", 500: "Something went wrong", 503: "Back in a moment"}


def build_error_response(request: Request, oauth_error: OAuthError, *, return_path: str | None = None) -> Response:
    page_context = PageContext.from_request(request)
    page_context.broker.error_recorder.record_error(oauth_error)
    if request.headers.get("accept") == "application/json":
        return JSONResponse(oauth_error.build_body(), oauth_error.status, oauth_error.build_headers())
    if return_path is None:
        # The parent of a missing or invalid request would only repeat the error.
        has_usable_parent = oauth_error.status != 404 and not oauth_error.code.startswith("invalid_")
        return_path = (has_usable_parent and _find_parent_page(request)) or "/inbox"
    title = _TITLES.get(oauth_error.status, "That did not work")
    response = page_context.render_page(
        "error", status=oauth_error.status, back=return_path, title=title, oauth_error=oauth_error
    )
    response.headers.update(oauth_error.build_headers())
    return response


def _encode_query(request: Request) -> str:
    return urlencode(request.query_params.multi_items())


def _find_parent_page(request: Request) -> str | None:
    return find_parent_page(request.scope["path"], _encode_query(request))


async def _handle_oauth_error(request: Request, oauth_error: OAuthError) -> Response:
    return build_error_response(request, oauth_error)


async def _handle_missing_session(request: Request, _error: SessionRequired) -> Response:
    """Renders the sign-in page at the requested URL, which is also the return URL for a provider sign-in."""
    page_context = PageContext.from_request(request)
    path = request.scope["path"]
    parent_path = _find_parent_page(request)
    if request.method == "GET":
        # A download does not replace the page, so the sign-in page would remain after it.
        if parent_path and path.endswith("/receipt"):
            return page_context.redirect(parent_path)
        return_path = sanitize_return_path(f"{path}?{_encode_query(request)}")
        if return_path == "/inbox":
            return_path = sanitize_return_path(path)
        return page_context.render_page("sign_in", back=return_path, clients=list(page_context.oidc_clients.values()))
    if parent_path and "text/html" in request.headers.get("accept", ""):
        # Reloading an error page would only repeat the POST.
        return page_context.redirect(f"{parent_path}?{SESSION_ENDED_PARAMETER}=1")
    return build_error_response(request, build_signed_out_error())


async def _handle_routing_error(request: Request, error: HTTPException) -> Response:
    # A browser's history or a restored tab requests a form's action with GET.
    if error.status_code == 405 and request.method == "GET" and (parent_path := _find_parent_page(request)):
        return PageContext.from_request(request).redirect(parent_path)
    description = "There is no page at this address." if error.status_code == 404 else f"{error.detail}."
    response = build_error_response(request, PageError("no_such_page", description, status=error.status_code))
    response.headers.update(error.headers or {})
    return response


async def _handle_disconnect(_request: Request, _error: ClientDisconnect) -> Response:
    return Response(status_code=400)


async def _handle_database_outage(request: Request, error: DatabaseUnavailable) -> Response:
    # An unconfirmed commit may still have happened, so this does not say that nothing was done.
    description = "Hopseal cannot reach its records. Reload the page in a moment to see where things stand."
    oauth_error = TemporarilyUnavailable(description)
    oauth_error.__cause__ = error
    return build_error_response(request, oauth_error)


async def _handle_unexpected_error(request: Request, _error: Exception) -> Response:
    """Starlette calls this outside `PageMiddleware`, and then re-raises the exception for the server to log."""
    description = "The fault is Hopseal's, and it has been logged. Reload the page to see where things stand."
    response = build_error_response(request, ServerError(description))
    response.headers.update(build_security_headers(request.scope["path"]))
    return response


HANDLERS: dict[int | type[Exception], Callable[[Request, Any], Coroutine[Any, Any, Response]]] = {
    OAuthError: _handle_oauth_error,
    SessionRequired: _handle_missing_session,
    HTTPException: _handle_routing_error,
    ClientDisconnect: _handle_disconnect,
    DatabaseUnavailable: _handle_database_outage,
    Exception: _handle_unexpected_error,
}
