"""The SDK's overhead, compared with the stock a2a-sdk without authentication."""

import contextlib
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence

import hopseal
from bench import cores, table
from bench.agent import Call, create_stock_call
from bench.agent_processes import (
    AGENT_IDS,
    TEXT,
    StockStore,
    allocate_urls,
    build_request,
    build_signed_request,
    deploy_broker_for_agents,
    run_agent,
)
from bench.load import send_requests

MESSAGE_COUNT, CALL_COUNT = 600, 50
# SQLite has one writer, so more connections would only make stock wait for its lock.
STOCK_CONNECTIONS: dict[StockStore, int] = {"SQLite": 4, "memory": 32}
STOCK_STORES = tuple(STOCK_CONNECTIONS)


async def measure_message_rate(url: str, requests: Sequence[bytes], connections: int = 32) -> float:
    result = await send_requests(int(url.rpartition(":")[2]), requests, connections=connections)
    assert all(body["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED" for body in result.json_bodies)
    return len(requests) / result.seconds


async def measure_messages() -> None:
    urls, rates = {variant: allocate_urls() for variant in ("serve", *STOCK_STORES)}, defaultdict(list)
    async with deploy_broker_for_agents(urls["serve"]) as broker, contextlib.AsyncExitStack() as stack:
        for variant, kind in (("serve", broker), *zip(STOCK_STORES, STOCK_STORES, strict=True)):
            cores.pin_process(
                await stack.enter_async_context(run_agent("travel", urls[variant], None, kind)), cores.SERVER
            )
        for _ in range(1 + table.ROUND_COUNT):
            url = urls["serve"]["travel"]
            requests = [build_signed_request(broker, url, hop) for hop in await broker.create_first_hops(MESSAGE_COUNT)]
            rates["serve"].append(await measure_message_rate(url, requests))
            for store in STOCK_STORES:
                url = urls[store]["travel"]
                requests = [build_request(url) for _ in range(MESSAGE_COUNT)]
                rates[store].append(await measure_message_rate(url, requests, STOCK_CONNECTIONS[store]))
    for store in STOCK_STORES:
        table.print_row(
            f"SendMessage a second under `serve`, against stock on {store}", rates["serve"][1:], rates[store][1:]
        )


async def measure_chains() -> None:
    """No process is pinned, because five processes run in sequence for each call."""
    cores.pin_process(os.getpid(), cores.ALL)
    urls, medians = {variant: allocate_urls() for variant in ("serve", *STOCK_STORES)}, defaultdict(list)
    async with deploy_broker_for_agents(urls["serve"]) as broker, contextlib.AsyncExitStack() as stack:
        for name, callee in zip(AGENT_IDS, (*AGENT_IDS[1:], None), strict=True):
            await stack.enter_async_context(run_agent(name, urls["serve"], callee, broker))
            for store in STOCK_STORES:
                await stack.enter_async_context(run_agent(name, urls[store], callee, store))
        chain = await hopseal.Chain.alone(broker.local_broker.agent("app"), urls["serve"]["travel"])

        async def call_guarded(text: str) -> str:
            return (await (await chain.send(urls["serve"]["travel"], text)).result()).text

        calls = {"serve": call_guarded} | {store: create_stock_call(urls[store]["travel"]) for store in STOCK_STORES}
        for _ in range(1 + table.ROUND_COUNT):
            for variant, call in calls.items():
                medians[variant].append(statistics.median([await _measure_call(call) for _ in range(CALL_COUNT)]))
    for store in STOCK_STORES:
        measure = f"An app's call through three agents, against stock on {store}"
        table.print_row(measure, medians["serve"][1:], medians[store][1:], unit=" ms")
    cores.pin_process(os.getpid(), cores.LOAD)


async def _measure_call(call: Call) -> float:
    started_at = time.perf_counter()
    assert await call(TEXT) == TEXT
    return (time.perf_counter() - started_at) * 1000
