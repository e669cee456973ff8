"""Token exchange throughput and latency."""

import contextlib
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from bench import exchange_targets, history, table
from bench.deployment import Deployment, deploy_broker
from bench.load import Client, LoadResult
from bench.timing import compute_percentile
from hopseal_broker.testing import LocalBroker
from tests.support import postgres
from tests.support.processes import run_replica

HOP_COUNT = 1500
RECORD_COUNT, AGENT_COUNT = 5_000_000, 10_000


async def run_interleaved(targets: Mapping[str, exchange_targets.ExchangeTarget]) -> dict[str, list[LoadResult]]:
    runs = defaultdict(list)
    for target in targets.values():
        # Warm up any JIT compiler, and make every agent's first call.
        await target.run_exchanges(max(2 * HOP_COUNT, len(target.callers)))
    for _ in range(table.ROUND_COUNT):
        for name, target in targets.items():
            runs[name].append(await target.run_exchanges(HOP_COUNT))
    return runs


def compute_rates(runs: list[LoadResult]) -> list[float]:
    return [len(run.bodies) / run.seconds for run in runs]


def compute_p99_latencies(runs: list[LoadResult]) -> list[float]:
    return [compute_percentile(run.latencies, 0.99) * 1000 for run in runs]


async def measure_against_peer(command: str | None) -> None:
    async with contextlib.AsyncExitStack() as stack:
        deployment = await stack.enter_async_context(deploy_broker())
        replica = await stack.enter_async_context(
            run_replica(deployment.local_broker.config_file, log=Path(os.devnull))
        )
        targets = {
            "same worker": exchange_targets.create_hopseal_target(deployment),
            "other worker": exchange_targets.create_hopseal_target(
                deployment, first_port=int(replica.at.rpartition(":")[2])
            ),
        }
        if command:
            targets["peer"] = await stack.enter_async_context(exchange_targets.run_peer(command))
        runs = await run_interleaved(targets)
        baseline_name = "the peer" if command else "nothing, as no --peer was given"
        table.print_row(
            f"Hops a second, against {baseline_name}", compute_rates(runs["same worker"]), compute_rates(runs["peer"])
        )
        table.print_row(
            "The same, when another worker signed the source",
            compute_rates(runs["other worker"]),
            compute_rates(runs["peer"]),
        )
        table.print_row(
            "p99 in the first run",
            compute_p99_latencies(runs["same worker"]),
            compute_p99_latencies(runs["peer"]),
            unit=" ms",
        )
        for verification_count in (2, 3):
            limits = [_measure_signature_limit(verification_count) for _ in range(table.ROUND_COUNT)]
            table.print_row(f"Hops a second that {verification_count} signature checks and one signature allow", limits)
    async with deploy_broker() as deployment:
        await _measure_idle_latency(exchange_targets.create_hopseal_target(deployment), deployment)


async def _measure_idle_latency(target: exchange_targets.ExchangeTarget, deployment: Deployment) -> None:
    sync_times, overheads = [], []
    # Warm up: until the WAL reaches its full size, each sync also extends the file.
    await target.run_exchanges(HOP_COUNT)
    for _ in range(table.ROUND_COUNT):
        sync_times.append(statistics.median(_time_disk_syncs(deployment.local_broker.config_file.parent)) * 1000)
        result = await target.run_exchanges(200, connections=1)
        overheads.append(statistics.median(result.latencies) * 1000 - sync_times[-1])
    table.print_row("One hop on an idle broker, beyond the disk's sync", overheads, unit=" ms")
    table.print_row("The disk's sync", sync_times, unit=" ms")


def _time_disk_syncs(directory: Path) -> Iterator[float]:
    """Yields the duration of each sync of one overwritten page, which is the minimum cost of a commit."""
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        for _ in range(200):
            os.pwrite(file.fileno(), os.urandom(4096), 0)
            started_at = time.perf_counter()
            os.fdatasync(file.fileno())
            yield time.perf_counter() - started_at


def _measure_signature_limit(verification_count: int) -> float:
    key = ec.generate_private_key(ec.SECP256R1())
    public_key = key.public_key()
    algorithm = ec.ECDSA(hashes.SHA256())
    message = bytes(500)
    started_at = time.perf_counter()
    for _ in range(500):
        signature = key.sign(message, algorithm)
        for _ in range(verification_count):
            public_key.verify(signature, message, algorithm)
    return 500 / (time.perf_counter() - started_at)


async def measure_on_postgresql() -> None:
    """PostgreSQL shares the load generator's core, because in production it would not share the broker's."""
    if postgres.find_binaries() is None:
        print("| Hops a second on PostgreSQL: its server is not installed | | | |")
        return
    with postgres.run_cluster() as cluster:
        async with (
            deploy_broker() as sqlite_broker,
            deploy_broker(database=cluster.create_database()) as postgresql_broker,
        ):
            runs = await run_interleaved(
                {
                    "sqlite": exchange_targets.create_hopseal_target(sqlite_broker),
                    "postgresql": exchange_targets.create_hopseal_target(postgresql_broker),
                }
            )
    table.print_row(
        "Hops a second on PostgreSQL, against SQLite", compute_rates(runs["postgresql"]), compute_rates(runs["sqlite"])
    )


async def measure_with_history() -> None:
    def prepare(local_broker: LocalBroker) -> None:
        history.add_hops(local_broker.broker.store.database, RECORD_COUNT)
        agents.extend(history.add_agents(local_broker.config_file, local_broker.issuer, AGENT_COUNT))

    agents: list[tuple[Client, str]] = []
    async with deploy_broker() as empty, deploy_broker(prepare) as full:
        runs = await run_interleaved(
            {
                "empty": exchange_targets.create_hopseal_target(empty),
                "full": exchange_targets.create_hopseal_target(full, agents),
            }
        )
    measure = (
        f"Hops a second with {RECORD_COUNT:,} hop records and {AGENT_COUNT:,} agents in turn, against an empty broker"
    )
    table.print_row(measure, compute_rates(runs["full"]), compute_rates(runs["empty"]))
