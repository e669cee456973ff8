"""Drives npm's openid-client in a Node.js subprocess, as any test agent."""

import asyncio
import contextlib
import json
from pathlib import Path

from tests.support.oauth_client import TOKEN_EXCHANGE, TOKEN_TYPE_PREFIX
from tests.support.sample_config import BOOK, CHARGE

PACKAGE = Path(__file__).parents[2] / "examples" / "javascript"


class LibraryError(Exception):
    """An error that openid-client threw: its class, the OAuth error code and the description."""


@contextlib.asynccontextmanager
async def run_process(*command, **options):
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE, **options)
    try:
        yield process
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
        await process.communicate()


class OpenIdClient:
    def __init__(self, process, broker):
        self._process = process
        self._broker = broker
        self._discovered = set()
        self.traffic = []  # The path and status of each request that the last call made.

    @classmethod
    @contextlib.asynccontextmanager
    async def launch(cls, node, broker):
        async with run_process(node, Path(__file__).with_suffix(".mjs"), stdin=asyncio.subprocess.PIPE) as process:
            yield cls(process, broker)

    async def __call__(self, agent, name, *parameters):
        """Runs one of the calls in openid_client.mjs."""
        if agent not in self._discovered:
            await self.discover(agent)
        self._process.stdin.write(json.dumps([agent, name, *parameters]).encode() + b"\n")
        line = await self._process.stdout.readline()
        assert line, "node exited. Its stderr has the cause."
        reply = json.loads(line)
        self.traffic = [tuple(request) for request in reply["traffic"]]
        if "failure" in reply:
            raise LibraryError(reply["failure"])
        return reply.get("result")

    async def discover(self, agent, algorithm="oauth2"):
        self._discovered.add(agent)
        return await self(
            agent, "discovery", self._broker.issuer, self._broker.keys[agent].to_pem().decode(), algorithm
        )

    async def push_authorization_request(self, **parameters):
        defaults = {
            "redirect_uri": self._broker.url("app") + "/callback",
            "resource": self._broker.url("travel"),
            "scope": f"openid {BOOK} {CHARGE}",
        }
        return await self("app", "buildAuthorizationUrlWithPAR", defaults | parameters)

    async def start_chain(self, user):
        pushed = await self.push_authorization_request()
        return await self("app", "authorizationCodeGrant", await user.allow(pushed["url"]), pushed["checks"])

    async def exchange(self, agent, tokens, **parameters):
        subject = {"subject_token": tokens["access_token"], "subject_token_type": TOKEN_TYPE_PREFIX + "access_token"}
        return await self(agent, "genericGrantRequest", TOKEN_EXCHANGE, subject | parameters)
