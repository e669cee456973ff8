"""A broker and its agents, in one directory and one event loop."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, Self

import tomlkit
from starlette.types import ASGIApp

import hopseal
from hopseal.wire.jose import PrivateKey
from hopseal_broker import config, files
from hopseal_broker.broker import Broker
from hopseal_broker.keys.encryption import generate_secret
from hopseal_broker.pages.return_urls import build_invite_url
from hopseal_broker.rules import principals
from hopseal_broker.server.app import App
from hopseal_broker.store.users import invites
from hopseal_broker.testing.loopback import bind_socket, serve_app
from hopseal_broker.testing.person import Person


class LocalBroker:
    """A real broker on a loopback port, which runs inside `async with`.

    Each agent gets a key, a loopback URL, and `<URL>/callback` as its redirect URI.

    Args:
        directory: Where the config file, keys and database are written.
        agents: Each agent's config table, by agent ID. Its keys override the generated ones.
        issuer_path: A path to append to the issuer URL, such as `/hopseal`.
        **settings: Other top-level keys of the broker's config.

    Attributes:
        issuer: The issuer URL.
        port: The broker's port.
        keys: Each agent's private key, by agent ID.
        config: The loaded config.
        config_file: The path of `hopseal.toml`.
        state_directory: The agents' state directory.
        broker: The `Broker` instance, once started.
    """

    def __init__(
        self, directory: Path, *, agents: Mapping[str, Mapping[str, Any]], issuer_path: str = "", **settings: Any
    ) -> None:
        self._exit_stack = contextlib.AsyncExitStack()
        self._server_stack = contextlib.AsyncExitStack()
        self._socket = bind_socket()
        self.port: int = self._socket.getsockname()[1]
        self._agent_sockets = {agent_id: self._exit_stack.enter_context(bind_socket()) for agent_id in agents}
        self._agents: dict[str, hopseal.Agent] = {}
        self.keys = {agent_id: PrivateKey.generate() for agent_id in agents}
        agent_tables = {}
        for agent_id, table in agents.items():
            url = f"http://127.0.0.1:{self._agent_sockets[agent_id].getsockname()[1]}"
            jwks_file = f"keys/{agent_id}.jwks.json"
            files.write_jwks(directory / jwks_file, self.keys[agent_id])
            agent_tables[agent_id] = {"url": url, "jwks_file": jwks_file, "redirect_uris": [f"{url}/callback"], **table}
        files.write_private(directory / "hopseal.secret", generate_secret().encode())
        config_values = {"issuer": f"http://localhost:{self.port}{issuer_path}", **settings, "agents": agent_tables}
        self.state_directory = directory / "agent-state"
        self.config_file = directory / "hopseal.toml"
        self.config_file.write_text(tomlkit.dumps(config_values), encoding="utf-8")
        # Ignore HOPSEAL_* variables, which may point at a real deployment's database.
        self.config = config.load(self.config_file, environment=False)
        self.issuer = self.config.issuer

    async def __aenter__(self) -> Self:
        await self._server_stack.enter_async_context(self._serve())
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._server_stack:
            await self._exit_stack.aclose()
            await asyncio.gather(*(agent.aclose() for agent in self._agents.values()))

    @contextlib.asynccontextmanager
    async def _serve(self) -> AsyncIterator[None]:
        self.broker = await asyncio.to_thread(Broker, self.config)
        async with serve_app(App(self.broker), self._socket):
            try:
                yield
            finally:
                self.broker.store.watchers.drain()

    @contextlib.asynccontextmanager
    async def stopped(self) -> AsyncIterator[None]:
        """Stops the broker for the duration of the block, then restarts it from its database and config file."""
        await self._server_stack.aclose()
        self._socket = bind_socket(self.port)
        try:
            yield
        finally:
            self.config = config.load(self.config_file, environment=False)
            await self.__aenter__()

    def url(self, agent_id: str) -> str:
        """Returns an agent's registered URL.

        Args:
            agent_id: A key of `agents`.

        Raises:
            KeyError: There is no such agent.
        """
        return self.config.agents[agent_id].url or ""

    def agent(self, agent_id: str) -> hopseal.Agent:
        """Returns the SDK's `Agent` for an agent ID. It is cached, and closed when the broker exits.

        Args:
            agent_id: A key of `agents`.

        Raises:
            KeyError: There is no such agent.
        """
        if agent_id not in self._agents:
            self._agents[agent_id] = hopseal.Agent(
                issuer=self.issuer,
                agent_id=agent_id,
                key=self.keys[agent_id],
                url=self.url(agent_id),
                state_directory=self.state_directory,
            )
        return self._agents[agent_id]

    async def host(self, agent_id: str, app: ASGIApp) -> None:
        """Serves an app at an agent's URL until the broker exits.

        Args:
            agent_id: A key of `agents`.
            app: The ASGI app.

        Raises:
            KeyError: There is no such agent.
        """
        await self._exit_stack.enter_async_context(serve_app(app, self._agent_sockets[agent_id]))

    async def invite(self, name: str) -> str:
        """Creates a single-use invite.

        Args:
            name: A local user's name, or a principal such as `corp|alice`.

        Returns:
            The URL at which the user enrols a passkey.
        """
        principal = principals.parse_user_principal(name, self.config.providers)
        invite = await self.broker.store.write(invites.create_invite, principal, now=time.time())
        return build_invite_url(self.config, invite)

    async def person(self, name: str) -> Person:
        """Invites and enrols a user.

        Args:
            name: A local user's name, or a principal such as `corp|alice`.

        Returns:
            A signed-in `Person`, which is closed when the broker exits.
        """
        person = Person(self.issuer)
        self._exit_stack.push_async_callback(person.aclose)
        await person.enrol(await self.invite(name))
        return person
