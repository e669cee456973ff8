"""Loads, starts and ends the session that a browser's cookie identifies."""

import time

from starlette.requests import Request
from starlette.responses import Response

from hopseal_broker.config import Config
from hopseal_broker.observability import request_context
from hopseal_broker.pages.authentication import cookies
from hopseal_broker.store import Store
from hopseal_broker.store.models import User, UserSession
from hopseal_broker.store.users import sessions


class SessionRequired(Exception):
    """The route requires a session, and the request has no valid session cookie."""


class SessionManager:
    """The session of one request. `user` is the user that `load_session` last found, or None."""

    def __init__(self, request: Request, config: Config, store: Store) -> None:
        self._request = request
        self._config = config
        self._store = store
        self.user: User | None = None

    async def load_session(self) -> UserSession | None:
        """Queries the store on every call, because an event stream can outlive its session."""
        secret = cookies.SESSION.read(self._config, self._request)
        session_with_user = None
        if secret:
            session_with_user = await self._store.read(sessions.find_session_with_user, secret, now=time.time())
        session, self.user = session_with_user or (None, None)
        request_context.get_request_context().principal = session.principal if session else None
        return session

    async def start_session(self, secret: str, response: Response) -> Response:
        """Ends any current session, sets the session cookie to `secret` on `response`, and returns `response`."""
        await self._delete_current_session()
        cookies.SESSION.set(self._config, response, secret)
        cookies.CHALLENGE.clear(self._config, response)
        return response

    async def end_session(self, response: Response) -> Response:
        """Ends any current session, clears the session cookie on `response`, and returns `response`."""
        await self._delete_current_session()
        cookies.SESSION.clear(self._config, response)
        return response

    async def _delete_current_session(self) -> None:
        if session := await self.load_session():
            await self._store.write(sessions.end_session, session, now=time.time())
