"""Latency of user-facing operations at two data sizes: `python -m bench.sizes`."""

import argparse
import asyncio
import contextlib
import statistics
import time
from typing import Any

from sqlalchemy import insert

import hopseal
from bench import table
from bench.deployment import Deployment, deploy_broker
from bench.timing import Timings
from hopseal_broker.rules.ids import generate_id
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Approval, TokenRecord
from hopseal_broker.testing import Person
from hopseal_trip.payments import PRICE
from tests.support import postgres
from tests.support.processes import run_broker_command, run_replica
from tests.support.signing import decode_claims

SIZES = (1000, 10_000)
BUDGET = hopseal.Budget("100000000", PRICE.currency)


def _copy_row(deployment: Deployment, model: type[Approval | TokenRecord], row_id: str, count: int) -> None:
    """Inserts `count` siblings of the row `row_id` directly into the table."""
    model_table = rows.get_table(model)
    with deployment.local_broker.broker.store.database.begin_transaction() as connection:
        row = connection.execute(model_table.select().filter_by(id=row_id)).mappings().one()
        copies = []
        for offset in range(1, count + 1):
            copy_id = generate_id(time.time())
            copy = {**row, "id": copy_id, "lineage": row["lineage"].replace(row_id, copy_id)}
            if row.get("redemption_position") is not None:
                copy["redemption_position"] += offset  # The column is unique.
            copies.append(copy)
        connection.execute(insert(model_table), copies)


async def _create_chain(deployment: Deployment, user: Person, hop_count: int) -> tuple[hopseal.Chain, str]:
    """Returns a chain with a budget and `hop_count` hops, and its hop to payments."""
    chain = await deployment.start_chain(user, BUDGET)
    hop = await deployment.create_payments_hop(chain)
    _copy_row(deployment, TokenRecord, decode_claims(hop)["jti"], hop_count - 3)
    return chain, hop


async def _pay(deployment: Deployment, user: Person, hop: str, timings: Timings) -> str:
    with timings.measure("Approval request, in a chain with a budget, N hops and N payments"):
        approval = await deployment.request_approval(hop)
    notice = decode_claims(approval["notice"])
    with timings.measure("Approval page and Approve, in that chain"):
        await user.approve(notice["url"])
    token = await deployment.poll_approval_token(approval)
    with timings.measure("Redeem, in that chain"):
        await deployment.redeem(token)
    return str(notice["approval_id"])


async def _measure_page(user: Person, url: str, timings: Timings, name: str) -> None:
    with timings.measure(name):
        response = await user.http.get(url)
    assert response.status_code == 200, response


async def measure_long_chain(deployment: Deployment, size: int, timings: Timings) -> str:
    local_broker, alice = deployment.local_broker, await deployment.local_broker.person("alice")
    chain, hop = await _create_chain(deployment, alice, size)
    _copy_row(deployment, Approval, await _pay(deployment, alice, hop, Timings()), size - 1)
    for _ in range(table.ROUND_COUNT):
        await _pay(deployment, alice, hop, timings)
        with timings.measure("Introspect, in that chain"):
            assert (await local_broker.agent("payments")._broker.post("introspection_endpoint", {"token": hop}))[
                "active"
            ]
        sibling_hop = await deployment.create_payments_hop(chain)
        with timings.measure("Revoke one hop of that chain"):
            await local_broker.agent("booking")._broker.post("revocation_endpoint", {"token": sibling_hop})
        await _measure_page(alice, f"{local_broker.issuer}/account", timings, "Account page, with that chain")
        await _measure_page(alice, f"{local_broker.issuer}/account/history", timings, "Past requests page, of N")
    return chain.id


async def measure_full_inbox(deployment: Deployment, size: int, timings: Timings) -> None:
    bob = await deployment.local_broker.person("bob")
    chain, hop = await _create_chain(deployment, bob, 4)
    _copy_row(
        deployment, Approval, decode_claims((await deployment.request_approval(hop))["notice"])["approval_id"], size - 1
    )
    for _ in range(table.ROUND_COUNT):
        await _measure_page(bob, f"{deployment.local_broker.issuer}/inbox", timings, "Inbox page, with N waiting")
    await chain.end()


async def measure_chain_revocation(deployment: Deployment, size: int, timings: Timings) -> None:
    carol = await deployment.local_broker.person("carol")
    for _ in range(table.ROUND_COUNT):
        chain, _ = await _create_chain(deployment, carol, size)
        with timings.measure("Revoke a chain of N hops"):
            await chain.end()


async def measure_commands(deployment: Deployment, chain_id: str, timings: Timings) -> None:
    for _ in range(table.ROUND_COUNT):
        for name, arguments in (
            ("`hopseal chain show`, of that chain", ("chain", "show", chain_id)),
            ("`hopseal audit --chain`, of that chain: 4 N events", ("audit", "--chain", chain_id)),
            ("`hopseal audit --user --limit 100`", ("audit", "--user", "alice", "--limit", "100")),
        ):
            with timings.measure(name):
                await run_broker_command(deployment.local_broker, *arguments)
        async with contextlib.AsyncExitStack() as stack:
            with timings.measure("`hopseal serve`, until it is ready, with all of that"):
                log = deployment.local_broker.config_file.with_name("log")
                await stack.enter_async_context(run_replica(deployment.local_broker.config_file, log=log))


async def measure_size(size: int, **settings: Any) -> Timings:
    timings = Timings()
    async with deploy_broker(max_asks_per_hour=2 * size, **settings) as deployment:
        chain_id = await measure_long_chain(deployment, size, timings)
        await measure_full_inbox(deployment, size, timings)
        await measure_chain_revocation(deployment, size, timings)
        await measure_commands(deployment, chain_id, timings)
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sizes", description=__doc__)
    parser.add_argument("--postgresql", action="store_true", help="on a throwaway cluster, instead of SQLite")
    options = parser.parse_args()
    runs = []
    with postgres.run_cluster() if options.postgresql else contextlib.nullcontext() as cluster:
        for size in SIZES:
            settings = {"database": cluster.create_database()} if cluster else {}
            runs.append(asyncio.run(measure_size(size, **settings)))
    print("| Median, ms |", " | ".join(f"N = {size:,}" for size in SIZES), "|\n|---|" + "--:|" * len(SIZES))
    for name in runs[0].seconds:
        print(f"| {name} |", " | ".join(f"{statistics.median(run.seconds[name]) * 1000:,.0f}" for run in runs), "|")


if __name__ == "__main__":
    main()
