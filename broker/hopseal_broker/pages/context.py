"""The per-request state of the pages, and the FastAPI dependencies that expose it to routes."""

from typing import Annotated

from fastapi import Depends
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from hopseal_broker.broker import Broker
from hopseal_broker.http import request_body
from hopseal_broker.pages.authentication.sessions import SessionManager, SessionRequired
from hopseal_broker.pages.rendering.renderer import PageRenderer
from hopseal_broker.rules.forms import Form
from hopseal_broker.store.models import UserSession
from hopseal_broker.upstream.oidc_client import OidcClient

MAX_BODY_BYTES = 32 * 1024
_SCOPE_KEY = "hopseal.page_context"


class PageContext:
    """Binds one request to the broker, its session manager and its renderer."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.broker: Broker = request.app.state.broker
        self.oidc_clients: dict[str, OidcClient] = request.app.state.oidc_clients
        self.config = self.broker.config
        self.store = self.broker.store
        self.sessions = SessionManager(request, self.config, self.store)
        self.renderer = PageRenderer(request, self.config, request.app.state.templates)

    @staticmethod
    def from_request(request: Request) -> PageContext:
        """Returns the instance that the request's route and exception handlers share."""
        if _SCOPE_KEY not in request.scope:
            request.scope[_SCOPE_KEY] = PageContext(request)
        page_context: PageContext = request.scope[_SCOPE_KEY]
        return page_context

    async def require_session(self) -> UserSession:
        session = await self.sessions.load_session()
        if session is None:
            raise SessionRequired
        return session

    async def read_body(self) -> bytes:
        return await request_body.read_body(self.request, limit=MAX_BODY_BYTES)

    async def read_form(self) -> Form:
        return Form(await self.read_body())

    def render(self, name: str, **values: object) -> str:
        """Renders the fragment template `name` for the user of the last loaded session."""
        return self.renderer.render_fragment(name, self.sessions.user, values)

    def render_page(self, name: str, *, status: int = 200, back: str = "/inbox", **values: object) -> Response:
        """Renders the page template `name`. `back` is the return path after a sign-in or sign-out."""
        return self.renderer.render_page(name, self.sessions.user, values, status=status, return_path=back)

    def redirect(self, path: str) -> Response:
        return RedirectResponse(self.config.url(path), 303)


async def _get_page_context(request: Request) -> PageContext:
    return PageContext.from_request(request)


async def _require_session(request: Request) -> UserSession:
    return await PageContext.from_request(request).require_session()


async def _load_session(request: Request) -> UserSession | None:
    return await PageContext.from_request(request).sessions.load_session()


async def _read_form(request: Request) -> Form:
    return await PageContext.from_request(request).read_form()


# FastAPI resolves dependencies in parameter order. Declare FormBody before CurrentSession to load the session after
# the body has arrived.
PageContextDependency = Annotated[PageContext, Depends(_get_page_context)]
CurrentSession = Annotated[UserSession, Depends(_require_session)]
OptionalSession = Annotated[UserSession | None, Depends(_load_session)]
FormBody = Annotated[Form, Depends(_read_form)]
