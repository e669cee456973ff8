"""Querying the audit log."""

import itertools
from collections.abc import Iterator

from hopseal_broker.admin import name_resolution
from hopseal_broker.admin.deployment import Deployment, QueryResult
from hopseal_broker.config import Config
from hopseal_broker.store.audit import query
from hopseal_broker.store.audit.reports import Report


def query_events(
    config: Config,
    *,
    user: str | None = None,
    agent_id: str | None = None,
    chain_id: str | None = None,
    since: int | None = None,
    until: int | None = None,
    limit: int | None = None,
) -> QueryResult[Iterator[Report]]:
    """Returns the matching events, oldest first. With `limit`, returns only the latest ones.

    Events outlive the config, so `agent_id` and the provider of `user` need not be in it. The filter values are checked
    only if no event matches.
    """
    deployment = Deployment(config, read_only=True)
    principal = user
    if user is not None and not (user.isprintable() and "|" in user):
        principal = name_resolution.parse_user(config, user)
    audit_filter = query.AuditFilter(principal, agent_id, chain_id, since, until)
    events = query.iterate_events(deployment.database, audit_filter, newest_first=bool(limit))
    first_event = next(events, None)
    if first_event is None:
        return QueryResult(iter(()), _check_filter_values(deployment, audit_filter))
    events = itertools.chain([first_event], events)
    if limit:
        events = reversed(list(itertools.islice(events, limit)))
    return QueryResult(events)


def _check_filter_values(deployment: Deployment, audit_filter: query.AuditFilter) -> list[str]:
    """Raises OperatorError for an unknown chain. Returns warnings for an unknown agent or user."""
    if audit_filter.chain_id:
        name_resolution.resolve_chain(deployment, audit_filter.chain_id)
    warnings = []
    if audit_filter.agent and audit_filter.agent not in deployment.config.agents:
        warnings.append(f"The config has no agent {audit_filter.agent}. {name_resolution.AGENT_LIST_HINT}")
    if audit_filter.principal:
        warnings += name_resolution.list_unknown_user_warnings(deployment, audit_filter.principal)
    return warnings
