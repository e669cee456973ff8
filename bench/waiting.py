"""Holds many tasks paused through three agents, and times approvals: `python -m bench.waiting [TASK_COUNT]`.

This process is the app and the users. It, the agents and the broker each have a limit of 1,024 open files.
"""

import argparse
import asyncio
import contextlib
import os
import random
import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import httpx
import uvloop

from bench.agent_processes import AGENT_IDS, TEXT, allocate_urls, run_agent
from bench.deployment import Deployment, deploy_broker, get_resident_megabytes
from bench.waiting_agent import limit_open_files
from hopseal.a2a import Delegation
from hopseal.a2a.client.pause_tracker import INITIAL_FOLLOW_SECONDS
from hopseal_broker.testing import Person

TASKS_PER_USER = 50
CONCURRENT_USERS = 8
IDLE_SECONDS = 20
APPROVAL_COUNT = 200
TIMEOUT_SECONDS = 1800
DAY_SECONDS = 86400


class PausedTask(NamedTuple):
    user: Person
    delegation: Delegation
    result: asyncio.Task[Delegation]


def count_open_files(process_id: int) -> int:
    return len(list(Path(f"/proc/{process_id}/fd").iterdir()))


def get_cpu_seconds(process_id: int) -> float:
    fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def record_peak_open_files(process_ids: Mapping[str, int], peak_counts: dict[str, int]) -> None:
    while True:
        for name, process_id in process_ids.items():
            peak_counts[name] = max(peak_counts.get(name, 0), count_open_files(process_id))
        await asyncio.sleep(0.5)


async def start_paused_task(deployment: Deployment, user: Person) -> PausedTask:
    chain = await deployment.start_chain(user)
    delegation = await chain.send(deployment.local_broker.url("travel"), TEXT)
    result = asyncio.create_task(delegation.result())
    while not delegation.notices:
        await asyncio.wait([result], timeout=0.05)
        if result.done():
            raise RuntimeError(f"A task ended without a pause: {result.result().text!r}")
    return PausedTask(user, delegation, result)


async def start_paused_tasks(deployment: Deployment, task_count: int) -> list[PausedTask]:
    tasks: list[PausedTask] = []
    user_slots = asyncio.Semaphore(CONCURRENT_USERS)
    started_at = time.monotonic()

    async def start_user_tasks(first_index: int) -> None:
        async with user_slots:
            user = await deployment.local_broker.person(f"user-{first_index}")
            for _ in range(min(TASKS_PER_USER, task_count - first_index)):
                tasks.append(await start_paused_task(deployment, user))
                if len(tasks) % 500 == 0:
                    print(f"{len(tasks):,} tasks are paused after {time.monotonic() - started_at:.0f} s.", flush=True)

    await asyncio.gather(*map(start_user_tasks, range(0, task_count, TASKS_PER_USER)))
    return tasks


async def measure_approval(task: PausedTask) -> float:
    """Returns the seconds from the request that the Approve button sends until the app has the task's result."""
    approved_at = 0.0

    async def record_approval_time(request: httpx.Request) -> None:
        nonlocal approved_at
        if request.url.path.endswith("/approve"):
            approved_at = time.perf_counter()

    (notice,) = task.delegation.notices
    task.user.http.event_hooks["request"].append(record_approval_time)
    await task.user.approve(notice.url)
    await task.result
    seconds = time.perf_counter() - approved_at
    task.user.http.event_hooks["request"].remove(record_approval_time)
    assert [receipt.id for receipt in task.delegation.receipts] == [notice.approval_id] == [task.delegation.text]
    return seconds


async def measure_waiting(deployment: Deployment, process_ids: Mapping[str, int], task_count: int) -> None:
    peak_counts: dict[str, int] = {}
    sampler = asyncio.create_task(record_peak_open_files(process_ids, peak_counts))
    initial_megabytes = {name: get_resident_megabytes(process_id) for name, process_id in process_ids.items()}
    tasks = await start_paused_tasks(deployment, task_count)
    await asyncio.sleep(INITIAL_FOLLOW_SECONDS + 5)  # Until no task has a connection of its own.

    initial_cpu_seconds = {name: get_cpu_seconds(process_id) for name, process_id in process_ids.items()}
    await asyncio.sleep(IDLE_SECONDS)
    print(f"\nWith {task_count:,} tasks paused:\n")
    print("| Process | Open files | Peak open files | Memory before, MB | Memory, MB | Idle CPU, % of a core |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, process_id in process_ids.items():
        cpu_share = (get_cpu_seconds(process_id) - initial_cpu_seconds[name]) / IDLE_SECONDS
        print(
            f"| {name} | {count_open_files(process_id)} | {peak_counts[name]} | {initial_megabytes[name]:.0f} "
            f"| {get_resident_megabytes(process_id):.0f} | {100 * cpu_share:.1f} |",
            flush=True,
        )
    sampler.cancel()

    approved_tasks = random.sample(tasks, min(APPROVAL_COUNT, task_count))
    seconds = [await measure_approval(task) for task in approved_tasks]
    p99_seconds = statistics.quantiles(seconds, n=100, method="inclusive")[-1]
    print(
        f"\nFrom Approve to the app's result, {len(seconds)} runs: "
        f"median {1000 * statistics.median(seconds):.0f} ms, p99 {1000 * p99_seconds:.0f} ms",
        flush=True,
    )
    assert sum(task.result.done() for task in tasks) == len(approved_tasks), "A task ended without its approval."
    for task in tasks:
        task.result.cancel()


async def main(task_count: int) -> None:
    limit_open_files()
    urls = allocate_urls()
    async with contextlib.AsyncExitStack() as stack:
        deployment = await stack.enter_async_context(
            deploy_broker(
                agents={name: {"url": url} for name, url in urls.items()},
                approval_seconds=DAY_SECONDS,
                chain_seconds=DAY_SECONDS,
                max_asks_per_hour=TASKS_PER_USER,
            )
        )
        process_ids = {"app": os.getpid()}
        for name, callee in zip(AGENT_IDS, (*AGENT_IDS[1:], None), strict=True):
            agent = run_agent(name, urls, callee, deployment, module="bench.waiting_agent")
            process_ids[name] = await stack.enter_async_context(agent)
        async with asyncio.timeout(TIMEOUT_SECONDS):
            await measure_waiting(deployment, process_ids | {"broker": deployment.pid}, task_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.waiting", description=__doc__)
    parser.add_argument("task_count", type=int, nargs="?", default=5000)
    uvloop.run(main(parser.parse_args().task_count))
