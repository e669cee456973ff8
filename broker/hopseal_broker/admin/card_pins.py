"""Fetching and verifying an agent's card, and comparing it with a pin."""

import json
from typing import Any

from hopseal.a2a.client import card_diff
from hopseal.a2a.client.card_resolver import fetch_card, read_card
from hopseal.a2a.protocol import card_signatures
from hopseal.errors import DelegationFailed
from hopseal.http.client_factory import create_agent_client, create_client, select_client
from hopseal.http.responses import FetchError
from hopseal.http.ssrf import PublicTransport
from hopseal_broker.config import Config
from hopseal_broker.errors import OperatorError
from hopseal_broker.keys.agent_keys import AgentKeys


async def fetch_verified_card(config: Config, agent_id: str) -> dict[str, Any]:
    agent = config.agents[agent_id]
    if not agent.url:
        raise OperatorError(f"{agent_id} has no card, because agents.{agent_id} has no url.")
    try:
        async with create_agent_client() as http, create_client(PublicTransport()) as public_http:
            agent_keys = AgentKeys(config, lambda url: select_client(url, config.private_hosts, http, public_http))
            keys = None if agent.unsigned_card else await agent_keys.get_keys(agent_id)
            return card_signatures.build_signed_content(
                read_card(await fetch_card(http, agent.url), agent.url, keys, None)
            )
    except (FetchError, DelegationFailed) as error:
        raise OperatorError(f"Nothing was pinned. {ascii(str(error))[1:-1]}") from None


def format_card_differences(pinned: dict[str, Any], card: dict[str, Any]) -> list[str]:
    """Returns ASCII-only diff lines, so that a card cannot inject terminal control sequences or invisible text."""
    return [
        f"{sign} {json.dumps(card_diff.format_path(path))[1:-1]}: {value}"
        for path, before, after in card_diff.list_changes(pinned, card)
        for sign, value in (("-", before), ("+", after))
        if value
    ]
