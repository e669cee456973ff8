"""Applies the rate limit, the Origin check and the security headers to every page request."""

import contextlib

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hopseal.wire import urls
from hopseal_broker.errors import OAuthError, PageError
from hopseal_broker.observability import request_context
from hopseal_broker.pages import exception_handlers
from hopseal_broker.pages.context import PageContext
from hopseal_broker.pages.security_headers import build_security_headers
from hopseal_broker.store.engine.database import DatabaseUnavailable


class PageMiddleware:
    def __init__(self, app: ASGIApp, *, issuer: str) -> None:
        self._app = app
        self._origin = urls.get_origin(issuer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in build_security_headers(scope["path"]).items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope)
        app = self._app
        try:
            await _check_rate_limit(PageContext(request))
            # SameSite is not enough: an agent on a sibling host name, or on another port, is the same site.
            if request.method not in ("GET", "HEAD") and request.headers.getlist("origin") != [self._origin]:
                description = f"This did not come from a page at {self._origin}, so nothing was done."
                raise PageError("wrong_origin", description, status=403)
        except OAuthError as oauth_error:
            app = exception_handlers.build_error_response(request, oauth_error)
        await app(scope, receive, send_with_headers)


async def _check_rate_limit(page_context: PageContext) -> None:
    """Exempts signed-in users, so that a flood from a shared IP address does not lock them out."""
    try:
        page_context.broker.limits.check_address_rate(
            request_context.get_request_context().address, per_second=page_context.config.address_rate
        )
    except OAuthError:
        with contextlib.suppress(DatabaseUnavailable):
            if await page_context.sessions.load_session():
                return
        raise
