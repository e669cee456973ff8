"""Simulating a path with the broker's own rules, and finding the config key that decides each step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hopseal.wire import authorization_details
from hopseal_broker import config
from hopseal_broker.admin.name_resolution import AGENT_LIST_HINT
from hopseal_broker.approvals import checks
from hopseal_broker.approvals.registry import HANDLER_CLASSES
from hopseal_broker.config.source_map import Key, Line, SourceMap
from hopseal_broker.errors import OAuthError, OperatorError, sanitize_for_message
from hopseal_broker.rules import approvals, downscoping, principals
from hopseal_broker.rules.downscoping import Scopes, Token
from hopseal_broker.rules.policy import Agent, Policy

_SAMPLE_PRINCIPAL = f"{principals.LOCAL}|someone"


@dataclass(frozen=True, slots=True)
class ExplanationStep:
    is_allowed: bool
    text: str
    keys: Sequence[Key] = ()  # The deciding config keys, present or missing. Empty if no config can change the result.


@dataclass(frozen=True, slots=True)
class Explanation:
    steps: list[ExplanationStep]
    source_map: SourceMap

    @property
    def is_allowed(self) -> bool:
        return all(step.is_allowed for step in self.steps)

    def list_source_lines(self, step: ExplanationStep) -> list[Line]:
        lines = [self.source_map.find_nearest_line(key) for key in step.keys]
        return [line for line in lines if line is not None]


def explain_config_path(
    config_file: Path, path: Sequence[str], *, scopes: Sequence[str], approval_type: str | None
) -> Explanation:
    """Explains whether `config_file` allows `path`, and a request for `approval_type` by its last agent.

    Every hop requests exactly `scopes`. If that is empty, each hop gets all the scopes that its edge allows.
    """
    if len(path) < 2:
        raise OperatorError("A path has at least two agents, as in `hopseal explain app travel`.")
    if approval_type is not None and approval_type not in authorization_details.TYPES:
        known_types = ", ".join(authorization_details.TYPES)
        raise OperatorError(
            f"{sanitize_for_message(approval_type)} is not an approval type. Use one of: {known_types}."
        )
    text = config.read_config_text(config_file)
    policy = config.parse(text, config_file)
    for agent_id in path:
        if agent_id not in policy.agents:
            raise OperatorError(f"{config_file} has no agent {sanitize_for_message(agent_id)}. {AGENT_LIST_HINT}")
    requested_scopes = downscoping.parse_requested_scopes(" ".join(scopes))
    return Explanation(list(_explain_path(policy, path, requested_scopes, approval_type)), SourceMap(text))


def _explain_path(
    policy: Policy, path: Sequence[str], scopes: Scopes | None, approval_type: str | None
) -> Iterator[ExplanationStep]:
    client_id = path[0]
    client = policy.agents[client_id]
    start_keys = client.list_start_keys()
    if start_keys:
        text = f"{client_id} starts a chain, by {' or '.join(start_keys)}"
        yield ExplanationStep(True, text, [("agents", client_id, start_keys[0])])
        yield _explain_chain_lifetime(policy, client_id)
    else:
        hint = "Set its redirect_uris, starts_from or acts_alone, or begin the path with the originating client."
        yield ExplanationStep(False, f"{client_id} cannot start a chain. {hint}", [("agents", client_id)])
    principal = principals.build_agent_principal(client_id) if start_keys == ["acts_alone"] else _SAMPLE_PRINCIPAL
    hops: list[Token] = []
    for length in range(2, len(path) + 1):
        caller, callee = path[length - 2 : length]
        try:
            hops.append(_simulate_last_hop(policy, path[:length], principal, scopes))
        except OAuthError as oauth_error:
            yield _explain_rejected_hop(policy, path[:length], hops, scopes, oauth_error)
            return
        scope_text = " ".join(sorted(hops[-1].scopes)) or "no scope"
        yield ExplanationStep(True, f"{caller} → {callee} carries {scope_text}", [_get_edge_key(path[:length])])
    if approval_type is not None:
        yield _explain_approval_request(policy, hops, approval_type, scopes)


def _explain_chain_lifetime(policy: Policy, client_id: str) -> ExplanationStep:
    keys: list[Key] = []
    if policy.agents[client_id].chain_seconds is not None:
        keys.append(("agents", client_id, "chain_seconds"))
    elif "chain_seconds" in policy.model_fields_set:
        keys.append(("chain_seconds",))
    return ExplanationStep(True, f"the chain lasts {policy.get_chain_seconds(client_id)} s", keys)


def _simulate_last_hop(policy: Policy, path: Sequence[str], principal: str, scopes: Scopes | None) -> Token:
    token, _ = downscoping.build_initial_tokens(
        policy, starter=path[0], principal=principal, target=path[1], scopes=None, now=0
    )
    # The initial hop silently drops scopes that its edge lacks. A hop from the lease raises an error instead.
    downscoping.compute_chain_scopes(policy, path[0], scopes)
    for callee in path[1:]:
        token = downscoping.build_next_hop(policy, token, target=callee, scopes=scopes, now=0)
    return token


def _explain_rejected_hop(
    policy: Policy, path: Sequence[str], hops: Sequence[Token], scopes: Scopes | None, oauth_error: OAuthError
) -> ExplanationStep:
    caller, callee = path[-2:]
    agent = policy.agents[caller]
    requested_scopes = scopes or frozenset()
    # Retry with the widest possible edge, so that the explanation never suggests an edge that would not help.
    available_scopes = hops[-1].scopes if hops else requested_scopes
    fields = agent.model_dump()  # model_copy would retain the maximum scopes cached for the old edges.
    fields["may_call"] = agent.may_call | {callee: available_scopes}
    widened_agents = policy.agents | {caller: Agent.model_construct(**fields)}
    try:
        _simulate_last_hop(policy.model_copy(update={"agents": widened_agents}), path, _SAMPLE_PRINCIPAL, scopes)
    except OAuthError as remaining_error:
        return ExplanationStep(False, f"{caller} → {callee}: {remaining_error.description} No config can allow this.")
    text = f"{caller} → {callee}: {oauth_error.description}"
    keys = [_get_edge_key(path)]
    if undeclared_scopes := requested_scopes.difference(policy.scopes):
        text += f" {sanitize_for_message(min(undeclared_scopes))} is not under [scopes] either."
    if not policy.agents[callee].url:
        text += f" agents.{callee} needs a url too."
    if scopes is None:
        keys += _find_scope_dropping_edge(hops, agent.may_call.get(callee, frozenset()))
    return ExplanationStep(False, text, keys)


def _explain_approval_request(
    policy: Policy, hops: Sequence[Token], kind: str, scopes: Scopes | None
) -> ExplanationStep:
    asker = hops[-1].path[-1]
    keys: list[Key] = [("agents", asker, "may_ask", kind)]
    try:
        checks.validate_request(policy, hops[-1], HANDLER_CLASSES[kind].build_sample(policy, asker))
    except OAuthError as oauth_error:
        text = oauth_error.description
        if oauth_error.code == "invalid_scope" and scopes is not None:
            text += " Add it with --scope, or leave --scope out."
        elif oauth_error.code == "invalid_scope":
            keys = [*_find_scope_dropping_edge(hops, frozenset({policy.agents[asker].may_ask[kind]})), *keys]
        elif oauth_error.code == "unknown_user_id":
            keys = [("agents", hops[0].path[0], "acts_alone")]
        elif oauth_error.code == "invalid_authorization_details":
            keys = [("agents", asker, "may_use")]
        return ExplanationStep(False, f"{asker} requests approval: {text}", keys)
    approval_seconds = approvals.compute_expiry(policy, hops[-1], requested_seconds=None, now=0)
    text = f"{asker} may request an approval of type {kind}, which lasts up to {approval_seconds} s"
    return ExplanationStep(True, text, keys)


def _find_scope_dropping_edge(hops: Sequence[Token], required_scopes: Scopes) -> list[Key]:
    """Returns the key of the first edge that drops all of `required_scopes`, in a list of at most one."""
    for hop in hops:
        if required_scopes and required_scopes.isdisjoint(hop.scopes):
            return [_get_edge_key(hop.path)]
    return []


def _get_edge_key(path: Sequence[str]) -> Key:
    return ("agents", path[-2], "may_call", path[-1])
