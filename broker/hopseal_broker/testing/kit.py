"""A preconfigured broker, client app and users, for testing your own agents."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import httpx
from a2a.types import Message
from starlette.types import ASGIApp

import hopseal
from hopseal.a2a import Delegation
from hopseal.wire.authorization_details import TYPES
from hopseal_broker.testing import isolation_check, loopback
from hopseal_broker.testing.local_broker import LocalBroker
from hopseal_broker.testing.person import Person

CLIENT_APP_ID = "test-app"
TEST_SCOPE = "test"  # Every chain carries this scope, and it is sufficient for requesting any type of approval.


class Kit:
    """A broker on which every agent may call every other with all `scopes`, and request any type of approval.

    The broker runs inside `async with`.

    Args:
        directory: Where the config file, keys and database are written.
        agents: The IDs of the agents under test. The first is the default for `name` and `to` arguments.
        scopes: The scopes to define, in addition to `test`.
        **settings: Top-level keys of the broker's config.

    Attributes:
        broker: The underlying `LocalBroker`.

    Raises:
        TypeError: `agents` or `scopes` is a string.
        ValueError: `agents` is empty, or contains the reserved name `test-app`.
    """

    def __init__(
        self, directory: Path, *, agents: Iterable[str] = ("agent",), scopes: Iterable[str] = (), **settings: Any
    ) -> None:
        if isinstance(agents, str) or isinstance(scopes, str):
            raise TypeError("agents and scopes must be lists of names, not strings.")
        self._agent_ids = list(agents)
        if not self._agent_ids or CLIENT_APP_ID in self._agent_ids:
            raise ValueError(f"agents must contain at least one name, and not the reserved name {CLIENT_APP_ID!r}.")
        all_scopes = list(dict.fromkeys([TEST_SCOPE, *scopes]))
        connections = settings.get("connections", {})
        agent_tables = {
            agent_id: {
                "may_call": {callee: all_scopes for callee in self._agent_ids if callee != agent_id},
                "may_ask": dict.fromkeys(TYPES, TEST_SCOPE),
                "may_use": {name: list(table.get("scopes", ())) for name, table in connections.items()},
            }
            for agent_id in (CLIENT_APP_ID, *self._agent_ids)
        }
        scope_descriptions = {scope: scope for scope in all_scopes}
        self.broker = LocalBroker(directory, agents=agent_tables, scopes=scope_descriptions, **settings)
        self._users: dict[str, User] = {}

    async def __aenter__(self) -> Self:
        await self.broker.__aenter__()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.broker.__aexit__(*error)

    def url(self, name: str | None = None) -> str:
        """Returns an agent's URL.

        Args:
            name: The agent's ID. Defaults to the first agent.

        Raises:
            ValueError: The kit has no such agent.
        """
        return self.broker.url(self._resolve_agent_name(name))

    async def host(self, create_app: Callable[[hopseal.Agent], ASGIApp], name: str | None = None) -> None:
        """Serves an app at an agent's URL until the kit exits.

        Args:
            create_app: Takes the `hopseal.Agent` and returns the ASGI app.
            name: The agent's ID. Defaults to the first agent.

        Raises:
            ValueError: The kit has no such agent.
        """
        name = self._resolve_agent_name(name)
        await self.broker.host(name, create_app(self.broker.agent(name)))

    async def user(self, name: str) -> User:
        """Returns a signed-in user with a passkey, who is enrolled on the first call.

        Args:
            name: The user's name. The principal is `local|<name>`.
        """
        if name not in self._users:
            self._users[name] = User(self, await self.broker.person(name))
        return self._users[name]

    async def assert_isolated(self, text: str = "Hello", *, to: str | None = None) -> list[str]:
        """Creates a task as one user, and checks that a second user cannot access it with any operation.

        Args:
            text: A message that makes the agent create a task, preferably one that stays open.
            to: The agent's ID. Defaults to the first agent.

        Returns:
            The names of the routes that were checked.

        Raises:
            AssertionError: Users are not isolated, or `text` created no task.
            ValueError: The kit has no such agent.
        """
        __tracebackhide__ = True
        url = self.url(to)
        users = [await self.user(name) for name in ("isolation-owner", "isolation-other")]
        chains = [await user.start(to=to) for user in users]
        try:
            owner, other = (chain.auth(url) for chain in chains)
            return await isolation_check.assert_isolated(
                url, owner, other, text, hook=f"{self.broker.url(CLIENT_APP_ID)}/hook"
            )
        finally:
            for chain in chains:
                await chain.end()

    def _resolve_agent_name(self, name: str | None) -> str:
        if name is not None and name not in self._agent_ids:
            raise ValueError(f"The kit has no agent {name!r}. Name it in @pytest.mark.hopseal(agents=[...]).")
        return name or self._agent_ids[0]


class User:
    """A simulated user who starts chains on the consent page and decides approvals with a passkey.

    Get one from `Kit.user`.

    Attributes:
        person: The `Person`, for the broker's other pages.
    """

    def __init__(self, kit: Kit, person: Person) -> None:
        self._kit = kit
        self.person = person

    async def start(
        self, *, to: str | None = None, scopes: Iterable[str] | None = None, budget: hopseal.Budget | None = None
    ) -> hopseal.Chain:
        """Starts a chain through the authorization code flow.

        Args:
            to: The ID of the first agent to call. Defaults to the kit's first agent.
            scopes: The scopes to request, in addition to `test`. Defaults to all of the kit's scopes.
            budget: The chain's budget, if any.

        Returns:
            The new chain.

        Raises:
            ValueError: The kit has no agent `to`.
            hopseal.BrokerError: The broker rejected the authorization request.
        """
        app = self._kit.broker.agent(CLIENT_APP_ID)
        requested_scopes = None if scopes is None else [TEST_SCOPE, *scopes]
        login = await hopseal.Chain.begin_login(
            app, self._kit.url(to), redirect_uri=f"{app.url}/callback", scopes=requested_scopes, budget=budget
        )
        return await hopseal.Chain.finish_login(app, login.saved, await self.person.allow(login.url))

    async def send(self, message: str | Message, *, to: str | None = None, **chain_options: Any) -> Delegation:
        """Sends a message in a new chain.

        Args:
            message: The text, or a complete A2A message.
            to: The agent's ID. Defaults to the kit's first agent.
            **chain_options: `scopes` and `budget`, as for `start`.

        Returns:
            The delegation that tracks the agent's task.

        Raises:
            hopseal.DelegationFailed: The agent rejected the message or could not be reached.
        """
        chain = await self.start(to=to, **chain_options)
        return await chain.send(self._kit.url(to), message)

    async def client(self, *, to: str | None = None, **chain_options: Any) -> httpx.AsyncClient:
        """Creates an HTTP client for a plain service, which authenticates its requests in a new chain.

        Args:
            to: The service's agent ID. Defaults to the kit's first agent.
            **chain_options: `scopes` and `budget`, as for `start`.

        Returns:
            A client whose base URL is the service's. Use it in `async with`.
        """
        url = self._kit.url(to)
        chain = await self.start(to=to, **chain_options)
        return loopback.create_client(base_url=url, auth=chain.auth(url))

    async def approve(self, task: Delegation | None = None, **input_values: str) -> None:
        """Waits for the next approval request and approves it.

        Args:
            task: The task that will request the approval. Defaults to the next request in the user's inbox.
            **input_values: The values for a private input, by field name.

        Raises:
            AssertionError: `task` ended or requires input without requesting an approval from this user.
            PageRequestRejected: The broker rejected the decision.
        """
        await self.person.approve(await self._wait_for_approval_url(task), **input_values)

    async def deny(self, task: Delegation | None = None) -> None:
        """Waits for the next approval request and denies it.

        Args:
            task: The task that will request the approval. Defaults to the next request in the user's inbox.

        Raises:
            AssertionError: `task` ended or requires input without requesting an approval from this user.
            PageRequestRejected: The broker rejected the decision.
        """
        await self.person.deny(await self._wait_for_approval_url(task))

    async def _wait_for_approval_url(self, task: Delegation | None) -> str:
        if task is None:
            return await self.person.wait_for_next_request()
        async with contextlib.aclosing(task.follow()) as updates:
            async for notices in updates:
                # The task's status may still carry the notice of an approval that was just decided.
                pending_urls = await self.person.inbox()
                for notice in notices:
                    if notice.url in pending_urls:
                        return notice.url
        raise AssertionError(f"The task ended, or needs input, without asking this user for an approval: {task.text!r}")
