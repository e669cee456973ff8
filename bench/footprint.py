"""The broker's memory use, and startup times."""

import subprocess
import sys
import time

from bench import cores, table
from bench.approvals import APPROVALS_PER_USER, hold_pending_approvals
from bench.deployment import deploy_broker
from tests.support.processes import HOPSEAL_EXECUTABLE

PENDING_COUNT = 5000


async def measure_memory() -> None:
    """One run on a migrated database, because setup is slow and runs differ by only about a megabyte."""
    async with deploy_broker(max_pending=APPROVALS_PER_USER, max_asks_per_hour=APPROVALS_PER_USER) as deployment:
        cores.pin_process(deployment.pid, cores.SERVER)
        table.print_row("Broker memory, idle (one run)", [deployment.get_memory_megabytes()], unit=" MB")
        async with hold_pending_approvals(deployment, PENDING_COUNT):
            loaded_megabytes = deployment.get_memory_megabytes()
    table.print_row(
        f"Broker memory, with {PENDING_COUNT:,} approvals and their long polls (one run)",
        [loaded_megabytes],
        unit=" MB",
    )


async def measure_startup() -> None:
    for name, command in (
        ("hopseal --help", [HOPSEAL_EXECUTABLE, "--help"]),
        ("import hopseal", [sys.executable, "-c", "import hopseal"]),
        ("from hopseal import Agent", [sys.executable, "-c", "from hopseal import Agent"]),
    ):
        table.print_row(f"`{name}`", [time_command(command) for _ in range(table.ROUND_COUNT)], unit=" s")


def time_command(command: list[object]) -> float:
    started_at = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started_at
