"""Fills a broker with old hop records and many agents."""

import time
from pathlib import Path

from sqlalchemy import text

from bench.load import Client
from hopseal.wire.jose import PrivateKey
from hopseal_broker import files
from hopseal_broker.rules.ids import compute_id_lower_bound
from hopseal_broker.store.engine.database import Database

TOKENS_PER_CHAIN = 5
_SEQUENCE_CTE = "WITH RECURSIVE counted(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM counted WHERE n + 1 < :count) "
_INSERT_CHAINS = """INSERT INTO chains (id, principal, starter, scope, started_at, expires_at, is_kept)
SELECT printf('%013d', :first + n * 1000) || lower(hex(randomblob(9))), 'local|user-' || (n % 1000), 'app',
       'payments:charge trips:book', :first / 1000 + n, :first / 1000 + n + 3600, 0 FROM counted"""
_INSERT_TOKENS = """
INSERT INTO tokens (id, chain_id, kind, lineage, path, audience, scope, issued_at, expires_at, horizon)
SELECT id || n, id, 'hop', id || ' ' || id || ' ' || id || n, 'app travel booking',
       'booking', scope, started_at, started_at + 120, expires_at FROM chains CROSS JOIN counted"""


def add_hops(database: Database, count: int) -> None:
    """Inserts `count` hop records directly into SQLite, with one chain per second ending an hour ago."""
    chain_count = count // TOKENS_PER_CHAIN
    first_id = int(compute_id_lower_bound(time.time() - chain_count - 3600))
    with database.begin_transaction() as connection:
        connection.execute(text(_SEQUENCE_CTE + _INSERT_CHAINS), {"count": chain_count, "first": first_id})
        connection.execute(text(_SEQUENCE_CTE + _INSERT_TOKENS), {"count": TOKENS_PER_CHAIN})
    with database.open_connection() as connection:
        connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")


def add_agents(config_file: Path, issuer: str, count: int) -> list[tuple[Client, str]]:
    """Registers `count` agents, each with its own key and URL. app may call each, and each may call booking."""
    agents = [
        (Client(f"agent-{index}", PrivateKey.generate(), issuer), f"https://agent-{index}.example")
        for index in range(count)
    ]
    tables, edges = [], ""
    for client, url in agents:
        files.write_jwks(config_file.parent / f"keys/{client.id}.json", client.key)
        edges += f'{client.id} = ["trips:book"]\n'
        tables.append(
            f'[agents.{client.id}]\nurl = "{url}"\njwks_file = "keys/{client.id}.json"\n'
            'may_call = { booking = ["trips:book"] }\n'
        )
    heading = "[agents.app.may_call]\n"
    config_file.write_text("\n".join([config_file.read_text().replace(heading, heading + edges), *tables]))
    return agents
