"""Listing, inspecting and revoking chains."""

import time

from hopseal_broker.admin.deployment import Deployment, QueryResult
from hopseal_broker.admin.name_resolution import list_unknown_user_warnings, parse_user, resolve_chain
from hopseal_broker.config import Config
from hopseal_broker.store.audit import entries, reports
from hopseal_broker.store.oauth import bulk_revocation, revocations


def list_chains(config: Config, *, user: str | None, limit: int) -> QueryResult:
    """Returns the latest `limit` chains, newest first."""
    deployment = Deployment(config, read_only=True)
    principal = None if user is None else parse_user(config, user)
    with deployment.database.open_connection() as connection:
        chains = reports.list_latest_chains(connection, principal=principal, limit=limit, now=time.time())
    if principal and not chains:
        return QueryResult(chains, list_unknown_user_warnings(deployment, principal))
    return QueryResult(chains)


def get_chain_report(config: Config, identifier: str) -> reports.Report:
    """Returns a chain with its tokens and approvals. `identifier` is a chain ID or an approval ID."""
    deployment = Deployment(config, read_only=True)
    chain = resolve_chain(deployment, identifier, allow_approval_id=True)
    with deployment.database.open_connection() as connection:
        return reports.build_chain_report(connection, chain, now=time.time())


def revoke_chain(config: Config, chain_id: str, *, actor: str | None) -> bool:
    """Returns False if the chain was already revoked."""
    deployment = Deployment(config)
    chain = resolve_chain(deployment, chain_id)
    with deployment.begin_audited_transaction(
        "chain revoke", actor=actor, chain_id=chain.id, principal=chain.principal
    ) as connection:
        was_revoked = bool(revocations.find_revoked_ids(connection, [chain.id]))
        bulk_revocation.revoke_chain(connection, chain, by=entries.OPERATOR, now=time.time())
    return not was_revoked


def revoke_all_chains(config: Config, *, actor: str | None) -> int:
    """Returns the number of chains that were revoked."""
    with Deployment(config).begin_audited_transaction("chain revoke --all", actor=actor) as connection:
        return bulk_revocation.revoke_all_chains(connection, by=entries.OPERATOR, now=time.time())
