"""Resolving the user, agent or chain that a command names, so that a misspelt name cannot report a success."""

from collections.abc import Iterable, Mapping

from hopseal_broker.admin.deployment import Deployment
from hopseal_broker.config import Config
from hopseal_broker.errors import OperatorError, sanitize_for_message
from hopseal_broker.rules import principals
from hopseal_broker.rules.near_matches import find_near_matches
from hopseal_broker.store.approvals import requests
from hopseal_broker.store.audit import known_names, reports
from hopseal_broker.store.models import Chain
from hopseal_broker.store.oauth import chains

AGENT_LIST_HINT = "`hopseal agent list` shows the IDs."


def parse_user(config: Config, name: str) -> str:
    """Returns the principal for `name`, whose provider must be in `config`. The user need not exist."""
    try:
        return principals.parse_user_principal(name, config.providers)
    except ValueError as error:
        raise OperatorError(f"{sanitize_for_message(name)} is not a valid user principal: {error}.") from None


def resolve_user(deployment: Deployment, name: str, *, remediation: str, allow_distinct_name: bool = False) -> str:
    """Returns a known user's principal, or, with `allow_distinct_name`, an unknown one that has no near match."""
    with deployment.database.open_connection() as connection:
        aliases = known_names.list_user_aliases(connection)
    principal = name if "|" in name else f"{principals.LOCAL}|{name}"
    if principal in aliases:
        return principal
    hint = _format_near_matches(name, aliases)
    try:
        principal = parse_user(deployment.config, name)
    except OperatorError as error:
        raise OperatorError(f"{error}{hint}") from None
    if hint or not allow_distinct_name:
        raise OperatorError(f"The broker has no user {principal}.{hint} {remediation}")
    return principal


def list_unknown_user_warnings(deployment: Deployment, principal: str) -> list[str]:
    """Returns one warning if the database has no record of `principal`, and otherwise none."""
    with deployment.database.open_connection() as connection:
        if reports.is_known_principal(connection, principal):
            return []
        hint = _format_near_matches(principal, known_names.list_user_aliases(connection))
    if not hint:
        hint = " Check the spelling and the provider prefix against `hopseal user list`."
    return [f"The broker has no record of user {principal}.{hint}"]


def require_known_agent(deployment: Deployment, agent_id: str, *, allow_removed: bool = True) -> None:
    """Raises OperatorError unless `agent_id` is in the config or, with `allow_removed`, in the database."""
    agent_ids = set(deployment.config.agents)
    if allow_removed and agent_id not in agent_ids:
        with deployment.database.open_connection() as connection:
            agent_ids |= known_names.list_agent_ids(connection)
    if agent_id not in agent_ids:
        hint = _format_near_matches(agent_id, dict.fromkeys(agent_ids, ()))
        raise OperatorError(f"The config has no agent {sanitize_for_message(agent_id)}.{hint} {AGENT_LIST_HINT}")


def resolve_chain(deployment: Deployment, identifier: str, *, allow_approval_id: bool = False) -> Chain:
    """Returns the chain with this ID or, with `allow_approval_id`, the chain of the approval with this ID."""
    if identifier.isprintable():
        with deployment.database.open_connection() as connection:
            approval = requests.get_approval(connection, identifier)
            if approval and not allow_approval_id:
                raise OperatorError(f"{approval.id} is an approval ID. Pass its chain ID: {approval.chain_id}.")
            chain = chains.get_chain(connection, approval.chain_id if approval else identifier)
        if chain:
            return chain
    raise OperatorError(f"There is no chain {sanitize_for_message(identifier)}. `hopseal chain list` shows the IDs.")


def _format_near_matches(name: str, aliases: Mapping[str, Iterable[str | None]]) -> str:
    matches = find_near_matches(name, aliases)
    # repr escapes any control character in a provider's subject.
    return f" Near matches: {', '.join(map(repr, matches))}." if matches else ""
