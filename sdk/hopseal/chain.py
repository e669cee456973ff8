"""`Chain`: the API for the app that starts a chain."""

# Keeps annotations as strings, so that `inspect.signature` works without the `a2a` extra.
from __future__ import annotations

import json
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self
from urllib.parse import parse_qs, urlsplit

import httpx
lazy from a2a.types import Message

from hopseal.client.agent import Agent
from hopseal.client.dpop_auth import HopAuth, HopsByMessage
from hopseal.client.token_source import build_lease_grant
from hopseal.errors import BrokerError, HopsealError
from hopseal.wire import constants, jose, urls
from hopseal.wire.authorization_details import Budget
from hopseal.wire.scopes import format_requested_scope
from hopseal.wire.tokens import Hop, Receipt
lazy from hopseal.a2a.client.delegation import Delegation

_SUBJECT_TOKEN_TYPES = {"id_token": constants.ID_TOKEN, "jwt": constants.JWT_TOKEN}


@dataclass(frozen=True, slots=True)
class Login:
    """An authorization code flow in progress.

    Attributes:
        url: The authorization URL to redirect the browser to.
        saved: The state for `Chain.finish_login`. Store it on the server, in that browser's session.
    """

    url: str
    saved: str = field(repr=False)


class Chain:
    """A chain of agent calls for one principal. Create one with `finish_login`, `from_provider`, `alone` or `resume`.

    Attributes:
        id: The chain ID, which is the `txn` claim of its tokens.
        principal: The user or agent that the chain acts for.
        expires_at: When the chain expires, in seconds since the Unix epoch.
    """

    def __init__(self, agent: Agent, *, id: str, principal: str, expires_at: int, lease: str) -> None:
        self.id = id
        self.principal = principal
        self.expires_at = expires_at
        self._agent = agent
        self._lease = lease
        # Keyed by callee URL and task ID, because each callee chooses its own task IDs.
        self._hops_by_task: dict[tuple[str, str], HopAuth] = {}
        self._hops_by_message = HopsByMessage()
        self._reconnect_timeout: float = constants.RECONNECT_TIMEOUT_SECONDS
        self._initial_auth: HopAuth | None = None  # Holds the hop that was issued with the lease, until it is used.

    def __repr__(self) -> str:
        return f"<Chain {self.id} for {self.principal}>"

    @staticmethod
    async def begin_login(
        agent: Agent, url: str, *, redirect_uri: str, scopes: Iterable[str] | None = None, budget: Budget | None = None
    ) -> Login:
        """Start the authorization code flow.

        Args:
            agent: The app that starts the chain.
            url: The registered URL of the first callee.
            redirect_uri: One of the app's registered redirect URIs.
            scopes: The scopes to request. None requests every scope that the edge allows.
            budget: The maximum total of the chain's payments.

        Returns:
            The authorization URL, and the state for `finish_login`.

        Raises:
            ValueError: `url` is invalid, or `scopes` is empty.
            BrokerUnavailable: The broker's metadata could not be fetched.
        """
        state = secrets.token_urlsafe(24)
        code_verifier = secrets.token_urlsafe(48)
        query = {
            "response_type": "code",
            "client_id": agent.id,
            "redirect_uri": redirect_uri,
            "resource": urls.require_secure(url, name="the callee's URL"),
            **_build_limit_parameters(scopes, budget),
            "state": state,
            "code_challenge": jose.compute_digest(code_verifier),
            "code_challenge_method": "S256",
            "dpop_jkt": agent.key.public.thumbprint,
        }
        endpoint_url = httpx.URL(await agent._broker.get_endpoint_url("authorization_endpoint"))
        authorization_url = endpoint_url.copy_merge_params({name: value for name, value in query.items() if value})
        saved = _serialize_state(agent, "login", state=state, verifier=code_verifier, redirect=redirect_uri, url=url)
        return Login(str(authorization_url), saved)

    @classmethod
    async def finish_login(cls, agent: Agent, saved: str, callback_url: str) -> Self:
        """Complete the authorization code flow.

        Args:
            agent: The app that called `begin_login`.
            saved: The `saved` attribute of the result of `begin_login`.
            callback_url: The URL that the browser was redirected to, with its query.

        Returns:
            The new chain.

        Raises:
            BrokerError: The user denied the request, or the broker rejected the code.
            BrokerUnavailable: The broker sent no usable response.
            HopsealError: `saved` is not this agent's, or `callback_url` does not match it.
        """
        login = _deserialize_state(agent, "login", saved)
        query = {name: values[0] for name, values in parse_qs(urlsplit(callback_url).query).items() if len(values) == 1}
        if not secrets.compare_digest(query.get("state", "").encode(), login["state"].encode()):
            raise HopsealError("The callback's state is not this login's. Begin the login again.")
        if query.get("iss") != agent.issuer:  # RFC 9207 §2.4
            raise HopsealError("The callback's iss is not this agent's broker. Begin the login again.")
        if "error" in query:
            raise BrokerError(query)
        if "code" not in query:
            raise HopsealError("The callback has no code. Begin the login again.")
        form = {
            "grant_type": "authorization_code",
            "code": query["code"],
            "code_verifier": login["verifier"],
            "redirect_uri": login["redirect"],
        }
        return await cls._start_chain(agent, login["url"], form)

    @classmethod
    async def from_provider(
        cls,
        agent: Agent,
        url: str,
        token: str,
        *,
        kind: Literal["id_token", "jwt"] = "id_token",
        scopes: Iterable[str] | None = None,
        budget: Budget | None = None,
    ) -> Self:
        """Start a chain from a token that an identity provider issued to the user.

        Args:
            agent: The app that starts the chain. The provider must be in its `starts_from`.
            url: The registered URL of the first callee.
            token: The user's ID token or JWT access token.
            kind: "id_token" for an ID token, or "jwt" for an access token.
            scopes: The scopes to request. None requests every scope that the edge allows.
            budget: The maximum total of the chain's payments.

        Returns:
            The new chain.

        Raises:
            ValueError: `kind` is unknown, or `scopes` is empty.
            BrokerError: The broker rejected the request.
            BrokerUnavailable: The broker sent no usable response.
        """
        if kind not in _SUBJECT_TOKEN_TYPES:
            raise ValueError("kind must be 'id_token' or 'jwt'")
        form = {
            "grant_type": constants.TOKEN_EXCHANGE,
            "subject_token": token,
            "subject_token_type": _SUBJECT_TOKEN_TYPES[kind],
            **_build_limit_parameters(scopes, budget),
        }
        return await cls._start_chain(agent, url, form)

    @classmethod
    async def alone(
        cls, agent: Agent, url: str, *, scopes: Iterable[str] | None = None, budget: Budget | None = None
    ) -> Self:
        """Start a chain whose principal is the agent itself. It has no user to request approvals from.

        Args:
            agent: The agent that starts the chain. Its config must set `acts_alone`.
            url: The registered URL of the first callee.
            scopes: The scopes to request. None requests every scope that the edge allows.
            budget: The maximum total of the chain's payments.

        Returns:
            The new chain.

        Raises:
            ValueError: `scopes` is empty.
            BrokerError: The broker rejected the request.
            BrokerUnavailable: The broker sent no usable response.
        """
        form = {"grant_type": "client_credentials", **_build_limit_parameters(scopes, budget)}
        return await cls._start_chain(agent, url, form)

    @classmethod
    async def _start_chain(cls, agent: Agent, url: str, form: Mapping[str, str]) -> Self:
        response = await agent._broker.post("token_endpoint", {**form, "resource": url}, is_repeatable=False)
        try:
            claims = await agent._broker.verify(response["access_token"], Hop.typ)
            hop = Hop.from_claims(claims, audience=url, now=time.time())
        except jose.InvalidToken as error:  # The broker tolerates more clock skew than this check does.
            raise HopsealError(error.describe("token that the broker just issued")) from None
        lease = response["refresh_token"]
        chain = cls(agent, id=hop.chain_id, principal=hop.principal, expires_at=hop.chain_expires_at, lease=lease)
        chain._initial_auth = chain.auth(url)
        chain._initial_auth._set_current_hop(response)
        return chain

    def save(self) -> str:
        """Serialize the chain and its tasks.

        Returns:
            The text for `resume`. It contains the chain's lease, so store it on the server.
        """
        tasks: dict[str, list[Any]] = {}
        for (_, task_id), auth in self._hops_by_task.items():
            member_name = task_id
            while member_name in tasks:  # Two callees chose the same ID. `task_ids` lists the exact IDs, in order.
                member_name += "'"
            tasks[member_name] = auth._serialize()
        return _serialize_state(
            self._agent,
            "chain",
            chain={"id": self.id, "principal": self.principal, "expires_at": self.expires_at, "lease": self._lease},
            tasks=tasks,
            task_ids=[task_id for _, task_id in self._hops_by_task],
            messages=[[message_id, auth._serialize()] for (_, message_id), auth in self._hops_by_message.items()],
            first=self._initial_auth._serialize() if self._initial_auth else None,
        )

    @classmethod
    def resume(
        cls, agent: Agent, saved: str, *, reconnect_timeout: float = constants.RECONNECT_TIMEOUT_SECONDS
    ) -> Self:
        """Restore a chain, in any process, without contacting the broker.

        Args:
            agent: The app that saved the chain.
            saved: The result of `save`.
            reconnect_timeout: How many seconds `tasks` wait for an unreachable agent that may resume them.

        Returns:
            The chain, with its tasks.

        Raises:
            HopsealError: `saved` is not a chain that `agent` saved.
        """
        fields = _deserialize_state(agent, "chain", saved)
        chain = cls(agent, **fields["chain"])
        chain._reconnect_timeout = reconnect_timeout
        task_ids = fields.get("task_ids", fields["tasks"])  # Format 1 has only the member names.
        for task_id, saved_auth in zip(task_ids, fields["tasks"].values(), strict=True):
            auth = HopAuth._deserialize(agent, chain._build_grant, saved_auth)
            chain._hops_by_task[auth.url, task_id] = auth
        for message_id, saved_auth in fields.get("messages", ()):
            auth = HopAuth._deserialize(agent, chain._build_grant, saved_auth)
            chain._hops_by_message[auth.url, message_id] = auth
        if fields["first"]:
            chain._initial_auth = HopAuth._deserialize(agent, chain._build_grant, fields["first"])
        return chain

    def auth(self, url: str, *, scopes: Iterable[str] | None = None) -> HopAuth:
        """Create an `httpx.Auth` that authenticates requests to one callee.

        Args:
            url: The registered URL of the agent or service.
            scopes: The scopes of its hops. None requests every scope that the edge allows.

        Returns:
            The `auth` for an `httpx.AsyncClient`. It signs only requests to `url` and to URLs below it.

        Raises:
            ValueError: `url` is invalid, or `scopes` is empty.
        """
        initial_auth = self._initial_auth
        if initial_auth and initial_auth.url == url and scopes is None:
            self._initial_auth = None
            return initial_auth
        return HopAuth(self._agent, self._build_grant, url, scopes)

    async def _build_grant(self) -> dict[str, str]:
        return build_lease_grant(self._lease)

    async def send(
        self,
        url: str,
        message: str | Message,
        *,
        scopes: Iterable[str] | None = None,
        reconnect_timeout: float = constants.RECONNECT_TIMEOUT_SECONDS,
    ) -> Delegation:
        """Send a message to an A2A agent. This requires the `a2a` extra.

        Args:
            url: The registered URL of the agent.
            message: The text to send, or an a2a-sdk `Message`.
            scopes: The scopes of the hop. None requests every scope that the edge allows.
            reconnect_timeout: How many seconds to wait for an unreachable agent, if it resumes its tasks.

        Returns:
            The delegation, once the agent has created a task or replied.

        Raises:
            ValueError: `url` is invalid, or `scopes` is empty.
            BrokerError: The broker did not issue a hop.
            BrokerUnavailable: The broker sent no usable response.
            DelegationFailed: The agent could not be reached, or rejected the message.
        """
        auth = self.auth(url, scopes=scopes)
        delegation = Delegation(
            auth, self.id, hops_by_message=self._hops_by_message, reconnect_timeout=reconnect_timeout
        )
        await delegation.send(message)
        if delegation.task_id:
            task_key = (auth.url, delegation.task_id)
            if task_key in self._hops_by_task:
                auth._include_hops_of(self._hops_by_task[task_key])
            self._hops_by_task[task_key] = auth
        return delegation

    @property
    def tasks(self) -> list[Delegation]:
        """The tasks that `send` has created, oldest first. Each one's state is unknown until it is followed."""
        return [
            Delegation(auth, self.id, task_id, reconnect_timeout=self._reconnect_timeout)
            for (_, task_id), auth in self._hops_by_task.items()
        ]

    async def list_receipts(self) -> list[Receipt]:
        """List the broker's receipts for this chain, even after it has ended.

        Returns:
            The verified receipt of every redemption in the chain.

        Raises:
            BrokerError: The broker rejected the request.
            BrokerUnavailable: The broker sent no usable response.
        """
        return await self._agent._broker.fetch_receipts({"token": self._lease})

    async def end(self) -> None:
        """Revoke the chain, with every hop, lease and open approval in it.

        Raises:
            BrokerError: The broker rejected the request.
            BrokerUnavailable: The broker did not confirm the revocation.
        """
        await self._agent._broker.revoke(self._lease)


def _build_limit_parameters(scopes: Iterable[str] | None, budget: Budget | None) -> dict[str, str]:
    return {
        "scope": format_requested_scope(scopes),
        "authorization_details": json.dumps([budget.to_wire()]) if budget else "",
    }


def _serialize_state(agent: Agent, kind: str, **fields: object) -> str:
    return json.dumps({"hopseal": [kind, agent.issuer, agent.id], **fields})


def _deserialize_state(agent: Agent, kind: str, saved: str) -> dict[str, Any]:
    try:
        fields = json.loads(saved)
    except TypeError, ValueError, RecursionError:
        fields = None
    if not isinstance(fields, dict) or fields.get("hopseal") != [kind, agent.issuer, agent.id]:
        raise HopsealError(f"This text is not a {kind} that agent {agent.id} saved. Begin the login again.")
    return fields
