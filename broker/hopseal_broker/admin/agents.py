"""Listing, disabling and enabling agents, and pinning their cards."""

import asyncio
import json
import time

from hopseal_broker.admin.card_pins import fetch_verified_card, format_card_differences
from hopseal_broker.admin.deployment import Deployment, QueryResult, query_if_created
from hopseal_broker.admin.name_resolution import require_known_agent
from hopseal_broker.config import Config
from hopseal_broker.rules.principals import build_agent_principal
from hopseal_broker.store.audit import entries, reports
from hopseal_broker.store.oauth import bulk_revocation, card_pins


def list_agents(config: Config) -> QueryResult:
    disabled_principals = query_if_created(config, reports.list_disabled_principals)
    return QueryResult(reports.list_agents(config, set(disabled_principals.rows)), disabled_principals.warnings)


def disable_agent(config: Config, agent_id: str, *, actor: str | None) -> int:
    """Returns the number of chains and hops that were revoked."""
    deployment = Deployment(config)
    require_known_agent(deployment, agent_id)
    with deployment.begin_audited_transaction("agent disable", actor=actor, agent=agent_id) as connection:
        return bulk_revocation.disable_agent(connection, agent_id, by=entries.OPERATOR, now=time.time())


def enable_agent(config: Config, agent_id: str, *, actor: str | None) -> bool:
    """Returns True if the agent was disabled."""
    deployment = Deployment(config)
    require_known_agent(deployment, agent_id)
    with deployment.begin_audited_transaction("agent enable", actor=actor, agent=agent_id) as connection:
        return bulk_revocation.enable_principal(connection, build_agent_principal(agent_id))


def pin_card(config: Config, agent_id: str, *, actor: str | None) -> list[str]:
    """Fetches, verifies and pins the agent's card. Returns its differences from the previous pin."""
    deployment = Deployment(config)
    require_known_agent(deployment, agent_id, allow_removed=False)
    card = asyncio.run(fetch_verified_card(config, agent_id))
    with deployment.begin_audited_transaction("agent pin", actor=actor, agent=agent_id) as connection:
        previous_pin = card_pins.get_pin(connection, agent_id)
        card_pins.save_pin(connection, agent_id, card, now=time.time())
    previous_card = json.loads(previous_pin.card) if previous_pin else {}
    return format_card_differences(previous_card, card)


def unpin_card(config: Config, agent_id: str, *, actor: str | None) -> bool:
    """Returns True if the agent's card was pinned."""
    deployment = Deployment(config)
    require_known_agent(deployment, agent_id)
    with deployment.begin_audited_transaction("agent pin --remove", actor=actor, agent=agent_id) as connection:
        return card_pins.remove_pin(connection, agent_id, now=time.time())
