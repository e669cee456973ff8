import asyncio
import inspect
import secrets
from urllib.parse import parse_qsl, urlencode

import pytest
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse
from starlette.routing import Route

from hopseal_broker.testing.loopback import bind_socket, serve_app
from tests.sdk.conftest import a2a_harness  # noqa: F401
from tests.support.sample_config import CHARGE

SCOPES = {"read": "See your calendar", "write": "Change your calendar"}


class CalendarServer:
    """A strict third party: its refresh tokens rotate, and using an old one revokes the grant."""

    def __init__(self):
        self.downscopes = True
        self.issued = []
        self.revoked = []
        self.refresh_tokens = {}
        self.response_hook = None  # Called with each token response, which it may modify.
        self.app = Starlette(
            routes=[
                Route("/authorize", self.authorize),
                Route("/token", self.issue_tokens, methods=["POST"]),
                Route("/revoke", self.revoke, methods=["POST"]),
            ]
        )

    async def authorize(self, request):
        self.query = query = request.query_params
        return RedirectResponse(f"{query['redirect_uri']}?{urlencode({'code': 'code', 'state': query['state']})}")

    async def issue_tokens(self, request):
        form = dict(parse_qsl((await request.body()).decode()))
        if form["grant_type"] == "authorization_code":
            assert create_s256_code_challenge(form["code_verifier"]) == self.query["code_challenge"]
            granted = self.query["scope"]
        elif (granted := self.refresh_tokens.pop(form["refresh_token"], None)) is None:
            self.refresh_tokens.clear()
            return JSONResponse({"error": "invalid_grant"}, 400)
        await asyncio.sleep(0.02)
        access_token = secrets.token_hex()
        refresh_token = secrets.token_hex()
        self.issued += [access_token, refresh_token]
        self.refresh_tokens[refresh_token] = granted
        scope = form.get("scope", granted) if self.downscopes else granted
        response = {"access_token": access_token, "refresh_token": refresh_token, "scope": scope, "expires_in": 60}
        if self.response_hook and inspect.isawaitable(hook_result := self.response_hook(response)):
            await hook_result
        return JSONResponse(response)

    async def revoke(self, request):
        self.revoked.append(dict(parse_qsl((await request.body()).decode()))["token"])
        return JSONResponse({})


@pytest.fixture
async def calendar():
    calendar = CalendarServer()
    listener = bind_socket()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    calendar.endpoints = {
        f"{name}_endpoint": f"{url}/{path}"
        for name, path in (("authorization", "authorize"), ("token", "token"), ("revocation", "revoke"))
    }
    async with serve_app(calendar.app, listener):
        yield calendar


@pytest.fixture
def endpoints(calendar):
    return calendar.endpoints


@pytest.fixture
def settings(settings, endpoints):
    connection = {
        "name": "Calendar",
        "client_id": "hopseal",
        "client_secret": "client-secret",
        "scopes": SCOPES,
        **endpoints,
    }
    asker = {
        "may_ask": dict.fromkeys(("payment", "private_input", "account"), CHARGE),
        "may_use": {"calendar": [*SCOPES]},
    }
    agents = settings["agents"] | {"payments": settings["agents"]["payments"] | asker}
    return settings | {"agents": agents, "connections": {"calendar": connection}}


@pytest.fixture
def connect():
    async def connect_account(user, url):
        """Runs the third party's consent flow from the approval page `url`. Returns the callback's response."""
        authorization_url = (await user.post(f"{url}/connect")).json()["url"]
        return await user.http.get((await user.http.get(authorization_url)).headers["location"])

    return connect_account
