"""One default `serve` agent's memory over many tasks and large messages: `python -m bench.agent_soak [TASK_COUNT]`."""

import asyncio
import statistics
import sys
import time

import uvloop

import hopseal
from bench.agent_processes import (
    allocate_urls,
    build_message_body,
    build_signed_request,
    deploy_broker_for_agents,
    run_agent,
)
from bench.deployment import Deployment, get_resident_megabytes
from bench.sdk import measure_message_rate
from hopseal_broker.testing import loopback

BATCH_SIZE = 1000
LARGE_MESSAGE_BYTES, LARGE_MESSAGE_COUNT = 15 * 1024 * 1024, 8
HEADERS = {"Content-Type": "application/json", "A2A-Version": "1.0"}


async def send_small_tasks(broker: Deployment, url: str, process_id: int, task_count: int) -> None:
    print("| Tasks | Memory, MB | Messages a second |\n|--:|--:|--:|", flush=True)
    for sent_count in range(BATCH_SIZE, task_count + 1, BATCH_SIZE):
        hops = await broker.create_first_hops(10)
        requests = [build_signed_request(broker, url, hops[index % 10]) for index in range(BATCH_SIZE)]
        rate = await measure_message_rate(url, requests)
        if sent_count == BATCH_SIZE or sent_count % (10 * BATCH_SIZE) == 0:
            print(f"| {sent_count:,} | {get_resident_megabytes(process_id):.0f} | {rate:.0f} |", flush=True)


async def send_large_messages(broker: Deployment, url: str, process_id: int) -> None:
    """The large responses are discarded unparsed, so that this process does not delay the small requests."""
    auth = (await hopseal.Chain.alone(broker.local_broker.agent("app"), url)).auth(url)

    async def send_message(body: bytes) -> float:
        started_at = time.perf_counter()
        async with http.stream("POST", url, content=body, timeout=120) as response:
            assert any([b"TASK_STATE_COMPLETED" in chunk async for chunk in response.aiter_raw()])
        return (time.perf_counter() - started_at) * 1000

    print("\n| Round of large messages | Memory after, MB | Small message: median, ms | worst, ms |\n|--:|--:|--:|--:|")
    async with loopback.create_client(auth=auth, headers=HEADERS) as http:
        for round_number in (1, 2):
            bodies = [build_message_body("x" * LARGE_MESSAGE_BYTES).encode() for _ in range(LARGE_MESSAGE_COUNT)]
            large_messages = asyncio.gather(*map(send_message, bodies))
            latencies = []
            while not large_messages.done():
                latencies.append(await send_message(build_message_body().encode()))
                await asyncio.sleep(0.02)
            await large_messages
            megabytes = get_resident_megabytes(process_id)
            print(f"| {round_number} | {megabytes:.0f} | {statistics.median(latencies):.0f} | {max(latencies):.0f} |")


async def run_soak(task_count: int) -> None:
    urls = allocate_urls()
    async with deploy_broker_for_agents(urls) as broker:
        async with run_agent("travel", urls, None, broker) as process_id:
            await send_small_tasks(broker, urls["travel"], process_id, task_count)
        async with run_agent("travel", urls, None, broker) as process_id:
            await send_large_messages(broker, urls["travel"], process_id)


if __name__ == "__main__":
    uvloop.run(run_soak(int(sys.argv[1]) if sys.argv[1:] else 100_000))
