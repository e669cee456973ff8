"""The agent cards that the operator has pinned."""

import json
from typing import Any

from sqlalchemy import Connection, delete, select
from sqlmodel import col

from hopseal.wire.jose import compute_digest
from hopseal_broker.store.engine import change_events, rows
from hopseal_broker.store.models import Pin


def get_pin(connection: Connection, agent_id: str) -> Pin | None:
    return rows.find_row(connection, Pin, col(Pin.agent_id) == agent_id)


def list_pin_digests(connection: Connection) -> dict[str, str]:
    return {row.agent_id: row.digest for row in connection.execute(select(col(Pin.agent_id), col(Pin.digest)))}


def save_pin(connection: Connection, agent_id: str, card: dict[str, Any], *, now: float) -> None:
    card_json = json.dumps(card, sort_keys=True)
    rows.upsert_row(
        connection, Pin(agent_id=agent_id, card=card_json, digest=compute_digest(card_json), pinned_at=int(now))
    )
    change_events.publish_events(connection, [change_events.PINS_TOPIC], now=now)


def remove_pin(connection: Connection, agent_id: str, *, now: float) -> bool:
    change_events.publish_events(connection, [change_events.PINS_TOPIC], now=now)
    return connection.execute(delete(Pin).filter_by(agent_id=agent_id)).rowcount > 0
