"""The app and its user. They place orders in a loop, and record what the SDK tells the app about each."""

import asyncio
import contextlib
import itertools
import json
import time
from collections import Counter
from dataclasses import dataclass, field
from random import Random

import httpx

import hopseal
from hopseal_broker.testing.person import PageRequestRejected

# Orders take these in turn, so that even a short run has a restart, a cancel and a denial.
SCENARIOS = (
    ("approve",),
    ("approve", "restart"),
    ("approve",),
    ("approve", "cancel"),
    ("deny",),
    ("approve",),
    ("approve", "restart", "cancel"),
    ("approve",),
    ("deny", "restart"),
    ("approve", "cancel"),
    ("approve", "restart"),
)
MAX_DECISION_SECONDS = 0.4
MAX_INTERRUPTION_SECONDS = 1
ORDER_TIMEOUT_SECONDS = 180


@dataclass
class Order:
    id: str
    amount: str
    decision: str  # What the user does with each of its approvals: "approve" or "deny".
    chains: list[hopseal.Chain] = field(default_factory=list)  # Another is started only if a `send` fails.
    kill_counts: Counter = field(default_factory=Counter)  # By agent, while the order was open.
    is_finished: bool = False
    outcome: str = "timed out"  # Or "completed", "cancelled by the app", a NotApproved reason, or another error.
    result_text: str = ""
    cancel_acknowledged_at: float | None = None
    is_outcome_known: bool = False
    reported_receipt_ids: set[str] = field(default_factory=set)  # From the result, the error or the cancel.
    chain_receipts: dict[str, hopseal.Receipt] = field(default_factory=dict)  # From `chain.list_receipts`, by ID.

    def record_outcome(self, outcome, delegation_or_error):
        self.outcome = outcome
        self.is_outcome_known = delegation_or_error.is_outcome_known
        self.reported_receipt_ids = {receipt.id for receipt in delegation_or_error.receipts}


async def retry_until_available(call):
    while True:
        with contextlib.suppress(hopseal.BrokerUnavailable):
            return await call()
        await asyncio.sleep(0.1)


class OrderClient:
    def __init__(self, broker, provider, user, orders, counts, seed):
        self._broker = broker
        self._provider = provider
        self._user = user
        self._orders = orders
        self._counts = counts
        self._seed = seed
        self._travel_url = broker.url("travel")
        self._agent = self._create_agent()

    async def run(self, stop_event):
        try:
            for index in itertools.count():
                if stop_event.is_set():
                    return
                await self._run_order(Random(f"{self._seed} order {index}"))
        finally:
            await self._agent.aclose()

    def _create_agent(self):
        return hopseal.Agent(issuer=self._broker.issuer, agent_id="app", key=self._broker.keys["app"])

    async def _run_order(self, random):
        decision, *interruptions = SCENARIOS[len(self._orders) % len(SCENARIOS)]
        order = Order(f"order-{len(self._orders)}", f"{random.randint(1, 500)}.00", decision)
        self._orders.append(order)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ORDER_TIMEOUT_SECONDS):
                await self._drive_order(order, interruptions, random)
        order.is_finished = True

    async def _drive_order(self, order, interruptions, random):
        decision_delay = random.uniform(0, MAX_DECISION_SECONDS)
        task = await self._send_order(order)
        if task is None:
            return
        saved_chain = order.chains[-1].save()
        decisions, has_notice = {}, asyncio.Event()

        def start_decision(url):
            has_notice.set()
            if url not in decisions:
                decisions[url] = subtasks.create_task(self._decide_approval(url, order.decision, decision_delay))

        async def follow_until_interruption():
            """Returns whether the task ended first. Most delays start at the notice, to race with the redemption."""
            should_wait_for_notice, delay = random.random() < 0.7, random.uniform(0, MAX_INTERRUPTION_SECONDS)

            async def wait_for_interruption():
                if should_wait_for_notice:
                    await has_notice.wait()
                await asyncio.sleep(delay)

            following = subtasks.create_task(self._follow_task(order, task, start_decision))
            interruption = subtasks.create_task(wait_for_interruption())
            await asyncio.wait([following, interruption], return_when=asyncio.FIRST_COMPLETED)
            following.cancel()
            interruption.cancel()
            await asyncio.wait([following])
            return not following.cancelled()

        # The user's decision is independent of the app, so it races with a restart or a cancel.
        async with asyncio.TaskGroup() as subtasks:
            if "restart" in interruptions:
                if await follow_until_interruption():
                    return
                task = await self._restart_app(random.choice([saved_chain, order.chains[-1].save()]))
            if "cancel" not in interruptions:
                await self._follow_task(order, task, start_decision)
            elif not await follow_until_interruption():
                await retry_until_available(task.cancel)
                order.cancel_acknowledged_at = time.time()
                order.record_outcome("cancelled by the app", task)

    async def _send_order(self, order):
        """Returns the delegation, or None if a `send` failed after a redemption."""

        def start_chain():
            token = self._provider.issue_token(jti=f"{order.id} {time.monotonic()}")
            return hopseal.Chain.from_provider(self._agent, self._travel_url, token)

        while True:
            chain = await retry_until_available(start_chain)
            order.chains.append(chain)
            try:
                return await chain.send(self._travel_url, json.dumps({"id": order.id, "amount": order.amount}))
            except (hopseal.DelegationFailed, hopseal.BrokerUnavailable) as error:
                self._counts["failed sends"] += 1
                await retry_until_available(chain.end)
                if await retry_until_available(chain.list_receipts):
                    order.record_outcome(repr(error), error)
                    return None
            await asyncio.sleep(0.2)

    async def _follow_task(self, order, task, start_decision):
        try:
            async with contextlib.aclosing(task.follow()) as updates:
                async for notices in updates:
                    for notice in notices:
                        start_decision(notice.url)
            await task.result()
        except hopseal.HopsealError as error:
            order.record_outcome(error.reason if isinstance(error, hopseal.NotApproved) else repr(error), error)
        else:
            order.record_outcome("completed", task)
            order.result_text = task.text

    async def _restart_app(self, saved_chain):
        """A new `Agent` has no connection, key or card of the old one, like a new process."""
        await self._agent.aclose()
        self._agent = self._create_agent()
        self._counts["app restarts"] += 1
        return hopseal.Chain.resume(self._agent, saved_chain).tasks[-1]

    async def _decide_approval(self, url, decision, delay):
        await asyncio.sleep(delay)
        while True:
            try:
                return await (self._user.approve(url) if decision == "approve" else self._user.deny(url))
            except PageRequestRejected as error:
                if error.status < 500:  # The approval was withdrawn, or a lost response hid this decision.
                    self._counts[f"decision rejected: {error.code}"] += 1
                    return None
            except httpx.TransportError:
                pass
            await asyncio.sleep(0.05)
