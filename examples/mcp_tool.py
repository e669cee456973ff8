"""The last hop: an agent calls a tool on the official `mcp` SDK, which sees the originating user.

[agents.loyalty]
url = "https://loyalty.example.com"
accepts = "bearer"
"""

import asyncio

import httpx2
import jwt
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater
from a2a.types import Part
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.types import TextContent
from starlette.types import ASGIApp

import hopseal
from hopseal_trip.cards import card


class HopVerifier:
    """The tool needs no Hopseal code: a Bearer hop is an ordinary RFC 9068 token."""

    def __init__(self, issuer: str, url: str) -> None:
        self._issuer = issuer
        self._url = url
        self._keys = jwt.PyJWKClient(f"{issuer}/jwks")

    async def verify_token(self, token: str) -> AccessToken | None:
        try:
            key = await asyncio.to_thread(self._keys.get_signing_key_from_jwt, token)
            claims = jwt.decode(token, key, algorithms=["ES256"], issuer=self._issuer, audience=self._url, leeway=10)
        except jwt.PyJWTError:
            return None
        # A token that is bound to a key must not pass without its proof (RFC 9449 §7.2).
        if jwt.get_unverified_header(token).get("typ") != "at+jwt" or "cnf" in claims:
            return None
        return AccessToken(
            token=token,
            client_id=claims["client_id"],
            scopes=claims["scope"].split(),
            expires_at=claims["exp"],
            resource=self._url,
            subject=claims["sub"],
            claims=claims,
        )


def create_tool(issuer: str, url: str) -> ASGIApp:
    auth = AuthSettings.model_validate(
        {"issuer_url": issuer, "resource_server_url": url, "validate_token_resource": True}
    )
    server = MCPServer("Loyalty", token_verifier=HopVerifier(issuer, url), auth=auth)

    @server.tool()
    def member() -> str:
        """Returns the owner of the loyalty account."""
        token = get_access_token()
        return f"{token.subject}, by way of {token.client_id}" if token else "Nobody"

    return server.streamable_http_app(stateless_http=True, json_response=True)


class Lookup(AgentExecutor):
    def __init__(self, tool_url: str) -> None:
        self._tool_url = tool_url

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        # The mcp SDK's client is httpx2's, so it takes the hop as a header rather than as an httpx.Auth.
        hop = await hopseal.caller().auth(self._tool_url).token()
        async with (
            httpx2.AsyncClient(headers={"Authorization": f"Bearer {hop}"}) as http,
            Client(streamable_http_client(f"{self._tool_url}/mcp", http_client=http)) as tool,
        ):
            result = await tool.call_tool("member")
        task = TaskUpdater(event_queue, context.task_id or "", context.context_id or "")
        parts = [Part(text=block.text) for block in result.content if isinstance(block, TextContent)]
        await task.complete(task.new_agent_message(parts))

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        """There is nothing to undo."""


def create_app(agent: hopseal.Agent, tool_url: str) -> ASGIApp:
    return hopseal.a2a.serve(agent, card("Lookup", "loyalty", "Finds the user's loyalty account."), Lookup(tool_url))
