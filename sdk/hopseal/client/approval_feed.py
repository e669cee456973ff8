"""Waits for any number of approvals over one long poll of the broker's approval feed."""

import asyncio
import contextvars
import itertools
import logging
import random
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from hopseal.client.polling_loops import compute_backoff, supervise_loop
from hopseal.errors import BrokerUnavailable, HopsealError
from hopseal.wire.constants import MAX_APPROVAL_IDS

log = logging.getLogger(__name__)

LONG_POLL_SECONDS = 25
BATCH_DELAY_SECONDS = 0.05  # Between requests, so that a busy agent's changes and new watches are batched.
TICK_SECONDS = 0.5
RECHECK_SECONDS = 180
# An approval may be created shortly before a watch on its chain starts, and reach the callee's status only after.
RECENT_APPROVAL_SECONDS = 60

FeedRequester = Callable[[Mapping[str, str], int], Awaitable[dict[str, Any]]]  # Takes a form and the seconds to wait.


class WakeReason(Enum):
    NOT_PENDING = auto()  # A watched approval was decided or cancelled, has expired, or is unknown to the broker.
    NEW_APPROVAL = auto()
    CHECK_DUE = auto()


@dataclass(eq=False, slots=True)
class _Watch:
    seen_ids: set[str]
    expires_at: float
    check_interval: float
    check_at: float
    result: asyncio.Future[WakeReason]

    def wake(self, reason: WakeReason) -> None:
        if not self.result.done():
            self.result.set_result(reason)


class ApprovalFeed:
    """One agent's watches on one event loop. It sends requests only while there is a watch.

    Watches are level-triggered: the state of each approval is read once the long poll has a cursor, and again after
    a gap, after an outage and every RECHECK_SECONDS. A lost change therefore only delays a watch.
    """

    def __init__(self, send_request: FeedRequester) -> None:
        self._send_request = send_request
        self._watches: set[_Watch] = set()
        self._watches_by_approval: dict[str, set[_Watch]] = {}
        self._watches_by_chain: dict[str, set[_Watch]] = {}
        self._recent_ids_by_chain: dict[str, set[str]] = {}  # Pending approvals that the long poll has listed.
        self._recent_evictions: OrderedDict[str, tuple[float, str]] = OrderedDict()  # Time and chain, by approval ID.
        self._unchecked_ids: set[str] = set()
        self._check_signal = asyncio.Event()
        self._cursor = ""
        self._is_following = False  # Whether the long poll will list every change from now on.
        self._is_broker_unavailable = False
        self._rechecked_at = 0.0
        self._tasks: list[asyncio.Task[None]] = []

    async def wait_for_change(
        self,
        approval_ids: Collection[str],
        *,
        expires_at: float,
        check_interval: float,
        chain_id: str | None = None,
        seen_ids: set[str] | None = None,
    ) -> WakeReason:
        """Wait until one of `approval_ids` is not pending. A broker outage raises nothing here.

        Args:
            approval_ids: The approvals to watch.
            expires_at: The wall-clock time at which the first of them expires.
            check_interval: Return CHECK_DUE after between half of and all these seconds. It is postponed during an
                outage, in which the check would fail.
            chain_id: If set, return NEW_APPROVAL when this chain has another pending approval that is not in
                `seen_ids`.
            seen_ids: Updated with each approval for which NEW_APPROVAL is returned.
        """
        seen_ids = set() if seen_ids is None else seen_ids
        seen_ids.update(approval_ids)
        result = asyncio.get_running_loop().create_future()
        watch = _Watch(seen_ids, expires_at, check_interval, _compute_check_time(check_interval), result)
        index_entries = [(self._watches_by_approval, approval_id) for approval_id in set(approval_ids)]
        if chain_id:
            index_entries.append((self._watches_by_chain, chain_id))
            self._report_new_approvals(watch, self._recent_ids_by_chain.get(chain_id, ()))
            if result.done():
                return watch.result.result()
        if not self._watches:
            self._start_tasks()
        self._watches.add(watch)
        for index, key in index_entries:
            index.setdefault(key, set()).add(watch)
        self._schedule_check(approval_ids)
        try:
            return await watch.result
        finally:
            self._watches.remove(watch)
            for index, key in index_entries:
                _remove_from_index(index, key, watch)
            if not self._watches:
                self._stop_tasks()

    def _start_tasks(self) -> None:
        self._is_following = self._is_broker_unavailable = False
        self._rechecked_at = time.time()
        # An empty context keeps the tasks from retaining the first waiter's context variables.
        self._tasks = [
            asyncio.create_task(supervise_loop(run_loop, log), context=contextvars.Context())
            for run_loop in (self._run_poll_loop, self._run_check_loop, self._run_deadline_loop)
        ]

    def _stop_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._unchecked_ids.clear()

    def _schedule_check(self, approval_ids: Collection[str]) -> None:
        self._unchecked_ids.update(approval_ids)
        self._check_signal.set()

    async def _run_poll_loop(self) -> None:
        failure_count = 0
        while True:
            try:
                wait_seconds = LONG_POLL_SECONDS if self._is_following else 0
                has_more = self._apply_page(await self._send_request({"cursor": self._cursor}, wait_seconds))
            except (HopsealError, LookupError, TypeError) as error:
                if not failure_count:
                    log.warning("No approval feed, so paused tasks learn of decisions late. %s", error)
                self._is_following = False
                self._is_broker_unavailable = isinstance(error, BrokerUnavailable)
                failure_count += 1
                await asyncio.sleep(compute_backoff(error, failure_count))
            else:
                failure_count = 0
                await asyncio.sleep(0 if has_more else BATCH_DELAY_SECONDS)

    def _apply_page(self, page: dict[str, Any]) -> bool:
        """Wake the watches that `page` affects. Return whether the broker has another page."""
        now = time.time()
        while self._recent_evictions and next(iter(self._recent_evictions.values()))[0] < now:
            self._evict_recent_approval(next(iter(self._recent_evictions)))
        pending_ids_by_chain: dict[str, set[str]] = {}
        for approval in page["approvals"]:
            self._evict_recent_approval(approval["id"])
            if approval["state"] == "pending":
                pending_ids_by_chain.setdefault(approval["chain_id"], set()).add(approval["id"])
                self._recent_ids_by_chain.setdefault(approval["chain_id"], set()).add(approval["id"])
                self._recent_evictions[approval["id"]] = (now + RECENT_APPROVAL_SECONDS, approval["chain_id"])
            else:
                self._report_not_pending(approval["id"])
        for chain_id, pending_ids in pending_ids_by_chain.items():
            for watch in self._watches_by_chain.get(chain_id, ()):
                self._report_new_approvals(watch, pending_ids)
        if page["gap"] or not self._is_following:
            self._schedule_check(self._watches_by_approval)
        self._cursor = page["cursor"]
        self._is_following = True
        self._is_broker_unavailable = False
        return bool(page["more"])

    def _evict_recent_approval(self, approval_id: str) -> None:
        if eviction := self._recent_evictions.pop(approval_id, None):
            _remove_from_index(self._recent_ids_by_chain, eviction[1], approval_id)

    def _report_not_pending(self, approval_id: str) -> None:
        for watch in self._watches_by_approval.get(approval_id, ()):
            watch.wake(WakeReason.NOT_PENDING)

    def _report_new_approvals(self, watch: _Watch, pending_ids: Collection[str]) -> None:
        if not watch.result.done() and not watch.seen_ids.issuperset(pending_ids):
            watch.seen_ids.update(pending_ids)
            watch.wake(WakeReason.NEW_APPROVAL)

    async def _run_check_loop(self) -> None:
        failure_count = 0
        while True:
            if not (self._is_following and self._unchecked_ids):
                self._check_signal.clear()
                await self._check_signal.wait()
                continue
            batch = set(itertools.islice(self._unchecked_ids, MAX_APPROVAL_IDS))
            self._unchecked_ids -= batch  # Before the request, so that a watch that starts during it is checked too.
            try:
                response = await self._send_request({"approval_ids": " ".join(batch)}, 0)
                pending_ids = {approval["id"] for approval in response["approvals"] if approval["state"] == "pending"}
            except (HopsealError, LookupError, TypeError) as error:
                if not failure_count:
                    log.warning("Could not read the states of %d approvals. %s", len(batch), error)
                self._unchecked_ids |= batch
                failure_count += 1
                await asyncio.sleep(compute_backoff(error, failure_count))
                continue
            failure_count = 0
            for approval_id in batch - pending_ids:
                self._report_not_pending(approval_id)
            await asyncio.sleep(BATCH_DELAY_SECONDS)

    async def _run_deadline_loop(self) -> None:
        # Timers use the monotonic clock, which ignores a suspended host and a changed system time.
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._apply_deadlines(time.time())

    def _apply_deadlines(self, now: float) -> None:
        for watch in self._watches:
            if now >= watch.expires_at:
                watch.wake(WakeReason.NOT_PENDING)
            elif now >= watch.check_at and self._is_broker_unavailable:
                watch.check_at = _compute_check_time(watch.check_interval)
            elif now >= watch.check_at:
                watch.wake(WakeReason.CHECK_DUE)
        if abs(now - self._rechecked_at) >= RECHECK_SECONDS:
            self._rechecked_at = now
            self._schedule_check(self._watches_by_approval)


def _compute_check_time(check_interval: float) -> float:
    return time.time() + check_interval * random.uniform(0.5, 1)  # noqa: S311


def _remove_from_index[T](index: dict[str, set[T]], key: str, value: T) -> None:
    index[key].remove(value)
    if not index[key]:
        del index[key]
