"""The authorization policy in the config. Anything that it does not allow is denied."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr

from hopseal.wire import authorization_details, urls
from hopseal.wire.display_text import validate_display_text
from hopseal_broker.errors import InvalidTarget, sanitize_for_message
from hopseal_broker.rules.vendors import VENDORS

MIN_CHAIN_SECONDS = 60
MAX_CHAIN_SECONDS = 30 * 86400
MAX_APPROVAL_SECONDS = 7 * 86400
ID_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
ID_RULE = "an ID is 1 to 64 letters, digits, dots, dashes or underscores, and starts with a letter or digit"
_SCOPE_RULE = "a scope is 1 to 128 ASCII characters, without spaces, quotes or backslashes"  # RFC 6749 §3.3


def _create_pattern_validator(pattern: str, rule: str) -> AfterValidator:
    def validate_pattern(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(rule)
        return text

    return AfterValidator(validate_pattern)


def _validate_identifier_url(url: str) -> str:
    if "?" in urls.require_secure(url):
        raise ValueError("must not have a query")
    return url


# URLs stay `str`: they are compared exactly, and pydantic's URL types would add a slash.
SecureUrl = Annotated[str, AfterValidator(urls.require_secure)]
IdentifierUrl = Annotated[str, AfterValidator(_validate_identifier_url)]
Id = Annotated[str, _create_pattern_validator(ID_PATTERN, ID_RULE)]
Scope = Annotated[str, _create_pattern_validator(r"[!#-\[\]-~]{1,128}", _SCOPE_RULE)]
Label = Annotated[str, AfterValidator(lambda text: validate_display_text(text, "it", limit=120))]


class Table(BaseModel):
    """The base of config tables: immutable, and rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Agent(Table):
    """An `[agents.ID]` table."""

    name: Label | None = None
    url: IdentifierUrl | None = None
    jwks_file: Path | None = None
    jwks_uri: SecureUrl | None = None
    unsigned_card: bool = False
    acts_alone: bool = False
    redirect_uris: tuple[SecureUrl, ...] = ()
    starts_from: dict[Id, Label] = {}
    chain_seconds: int | None = Field(None, ge=MIN_CHAIN_SECONDS, le=MAX_CHAIN_SECONDS)
    may_call: dict[Id, frozenset[Scope]] = {}
    may_ask: dict[str, Scope] = {}
    may_use: dict[Id, frozenset[Scope]] = {}
    accepts: Literal["dpop", "bearer"] = "dpop"

    @cached_property
    def max_scopes(self) -> frozenset[str]:
        """The maximum scopes of a chain that this agent starts."""
        return frozenset().union(*self.may_call.values())

    def list_start_keys(self) -> list[str]:
        """Returns the config keys that let this agent start a chain."""
        return [key for key in ("redirect_uris", "starts_from", "acts_alone") if getattr(self, key)]


class ClientCredentials(Table):
    """The broker's credentials as an OAuth client of another server."""

    client_secret: SecretStr | None = None
    client_secret_file: Path | None = None


def _validate_vendor(name: str) -> str:
    if name not in VENDORS:
        raise ValueError(f"must be one of {', '.join(VENDORS)}")
    return name


def _validate_token_member(name: str) -> str:
    if re.search(r"token|secret|^(scope|expires_in)$", name, re.IGNORECASE):
        raise ValueError("must not name a token, a secret, scope or expires_in")
    return name


class Connection(ClientCredentials):
    """A `[connections.NAME]` table."""

    name: Label
    authorization_endpoint: SecureUrl
    token_endpoint: SecureUrl
    revocation_endpoint: SecureUrl | None = None
    client_id: Label
    auth_method: Literal["client_secret_basic", "client_secret_post"] = "client_secret_basic"
    scopes: dict[Scope, Label]
    extra_scopes: frozenset[Scope] = frozenset()
    parameters: dict[str, str] = {}
    vendor: Annotated[str, AfterValidator(_validate_vendor)] | None = None
    token_members: frozenset[Annotated[Label, AfterValidator(_validate_token_member)]] = frozenset()


class Policy(Table):
    hop_seconds: int = Field(120, ge=30, le=300)
    chain_seconds: int = Field(3600, ge=MIN_CHAIN_SECONDS, le=MAX_CHAIN_SECONDS)
    approval_seconds: int = Field(600, ge=30, le=MAX_APPROVAL_SECONDS)
    max_pending: int = Field(5, ge=1)
    max_asks_per_hour: int = Field(30, ge=1)
    scopes: dict[Scope, Label] = {}
    agents: dict[Id, Agent] = {}
    connections: dict[Id, Connection] = {}

    @cached_property
    def _ids_by_url(self) -> dict[str, str]:
        return {agent.url: agent_id for agent_id, agent in self.agents.items() if agent.url}

    def get_agent_name(self, agent_id: str) -> str:
        """Returns the agent's display name, or `agent_id` if it has none or is no longer in the config."""
        agent = self.agents.get(agent_id)
        return (agent and agent.name) or agent_id

    def get_chain_seconds(self, starter: str) -> int:
        """Returns the lifetime of a chain that the agent `starter` starts."""
        return self.agents[starter].chain_seconds or self.chain_seconds

    def resolve_target(self, *, resource: str | None, audience: str | None) -> str | None:
        """Returns the agent ID that `resource` (a URL) or `audience` (an ID) names (RFC 8693 §2.1), if either is given.

        Raises:
            InvalidTarget: No agent has the URL `resource`, or `audience` names a different agent.
        """
        if resource is None:
            return audience
        agent_id = self._ids_by_url.get(resource)
        if agent_id is None:
            similar_url = resource.removesuffix("/") if resource.endswith("/") else f"{resource}/"
            hint = "use the callee's url from the config"
            if similar_url in self._ids_by_url:
                hint = f"use {sanitize_for_message(similar_url)}"
            raise InvalidTarget(f"No agent has the URL {sanitize_for_message(resource)}. URLs match exactly: {hint}.")
        if audience not in (None, agent_id):
            raise InvalidTarget("resource and audience name different agents. A hop has one audience.")
        return agent_id

    def find_problems(self) -> Iterator[str]:
        """Yields each inconsistency between tables, as its config key, a description and a remediation."""
        if "openid" in self.scopes:
            yield "scopes.openid: OpenID Connect reserves this name. Choose another."
        first_ids_by_url: dict[str, str] = {}
        for agent_id, agent in self.agents.items():
            key = f"agents.{agent_id}"
            if agent.accepts == "bearer":
                if not agent.url or agent.may_call or agent.may_ask:
                    yield f"{key}.accepts: a Bearer hop ends its path. Give this a url, and no may_call or may_ask."
            elif (agent.jwks_file is None) == (agent.jwks_uri is None):
                yield f"{key}.jwks_file: give the agent's public keys by exactly one of jwks_file and jwks_uri."
            if agent.url:
                first_id = first_ids_by_url.setdefault(urls.normalise(agent.url).rstrip("/"), agent_id)
                if first_id != agent_id:
                    yield f"{key}.url: agents.{first_id} has the same URL. Give each agent its own."
            yield from self._find_may_call_problems(agent_id, agent)
            yield from self._find_may_use_problems(agent_id, agent)
            yield from self._find_may_ask_problems(agent_id, agent)

    def _find_may_call_problems(self, agent_id: str, agent: Agent) -> Iterator[str]:
        for callee, scopes in agent.may_call.items():
            key = f"agents.{agent_id}.may_call.{callee}"
            if callee == agent_id:
                yield f"{key}: no agent appears twice in a path. Remove this edge."
            elif callee not in self.agents:
                yield f"{key}: there is no such agent. Add it, or remove this edge."
            elif not self.agents[callee].url:
                yield f"{key}: that agent cannot be called. Give agents.{callee} a url."
            yield from self._find_undeclared_scopes(key, scopes)

    def _find_may_use_problems(self, agent_id: str, agent: Agent) -> Iterator[str]:
        for name, scopes in agent.may_use.items():
            key = f"agents.{agent_id}.may_use.{name}"
            if name not in self.connections:
                yield f"{key}: there is no such connection. Add [connections.{name}]."
            elif unknown_scopes := scopes.difference(self.connections[name].scopes):
                yield f"{key}: add {sanitize_for_message(min(unknown_scopes))} under [connections.{name}.scopes]."

    def _find_may_ask_problems(self, agent_id: str, agent: Agent) -> Iterator[str]:
        key = f"agents.{agent_id}.may_ask"
        for type_name in agent.may_ask.keys() - authorization_details.TYPES.keys():
            type_names = ", ".join(authorization_details.TYPES)
            yield f"{key}: {sanitize_for_message(type_name)} is not an approval type. Use one of: {type_names}."
        yield from self._find_undeclared_scopes(key, frozenset(agent.may_ask.values()))

    def _find_undeclared_scopes(self, key: str, scopes: frozenset[str]) -> Iterator[str]:
        for scope in sorted(scopes.difference(self.scopes)):
            yield f"{key}: the scope {sanitize_for_message(scope)} is not declared. Add it under [scopes]."
