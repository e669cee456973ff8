"""Polls the broker's revocation feed, so that hops can be verified offline and still be revoked."""

import asyncio
import contextvars
import logging
import time
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from hopseal.client.polling_loops import compute_backoff, supervise_loop
from hopseal.errors import HopsealError
from hopseal.wire.tokens import Hop

log = logging.getLogger(__name__)

LONG_POLL_SECONDS = 10
POLL_INTERVAL_SECONDS = 0.2  # Batches a busy agent's entries: every task that ends has its hop revoked.
FIRST_POLL_TIMEOUT_SECONDS = 3
REVOKED_CACHE_SECONDS = 360  # Longer than the maximum lifetime of a hop.
MIN_FEED_TIMEOUT_SECONDS = 30


@dataclass(eq=False, slots=True)
class Watch:
    hop: Hop
    kid: object
    on_revoked: Callable[[], object]
    is_stream: bool


class RevocationFeed:
    """The recently revoked hops that are addressed to one agent, and the callbacks that watch for them."""

    def __init__(
        self, poll: Callable[[dict[str, str], int], Awaitable[dict[str, Any]]], on_keys_changed: Callable[[], None]
    ) -> None:
        self._poll = poll
        self._on_keys_changed = on_keys_changed
        self._position: dict[str, str] = {}
        self._eviction_times_by_hop_id: OrderedDict[str, float] = OrderedDict()
        self._watches: defaultdict[str, set[Watch]] = defaultdict(set)
        self._last_response_at = time.time()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Start polling if necessary. Return once the feed has caught up, or the first poll has failed or timed out."""
        if not self._tasks or any(task.done() or task.cancelling() for task in self._tasks):
            for task in self._tasks:
                task.cancel()
            self._first_poll_done = asyncio.Event()
            self._tasks = [_start_loop(self._run_poll_loop), _start_loop(self._run_stream_expiry_loop)]
        await self._first_poll_done.wait()

    def restart_from_beginning(self) -> None:
        """Read the feed from its start, for tasks from an earlier process, whose hops may have expired since."""
        self._position = {**self._position, "cursor": "start"}
        if self._tasks and self._tasks[0].cancel():
            self._first_poll_done.clear()  # The same event, since requests may already be waiting for it.
            self._tasks[0] = _start_loop(self._run_poll_loop)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def is_revoked(self, hop_id: str) -> bool:
        return hop_id in self._eviction_times_by_hop_id

    def watch(self, hop: Hop, kid: object, on_revoked: Callable[[], object], *, is_stream: bool = False) -> Watch:
        """Call `on_revoked` once if `hop` is revoked, or if the signing key `kid` is withdrawn.

        With `is_stream`, also call it when the chain expires, or when the feed is unavailable for a hop's lifetime.
        """
        watch = Watch(hop, kid, on_revoked, is_stream)
        self._watches[hop.id].add(watch)
        if self.is_revoked(hop.id):
            asyncio.get_running_loop().call_soon(self._notify_watch, watch)
        return watch

    def unwatch(self, watch: Watch) -> None:
        self._watches[watch.hop.id].discard(watch)
        if not self._watches[watch.hop.id]:
            del self._watches[watch.hop.id]

    def _list_watches(self) -> list[Watch]:
        return [watch for watches in self._watches.values() for watch in watches]

    def _notify_watch(self, watch: Watch) -> None:
        if watch in self._watches.get(watch.hop.id, ()):
            self.unwatch(watch)
            try:
                watch.on_revoked()
            except Exception:
                log.exception("A revocation callback failed in chain %s", watch.hop.chain_id)

    async def _run_poll_loop(self) -> None:
        asyncio.get_running_loop().call_later(FIRST_POLL_TIMEOUT_SECONDS, self._first_poll_done.set)
        failure_count = 0
        while True:
            delay = POLL_INTERVAL_SECONDS
            try:
                # Requests wait for the first poll, so it must not wait for a revocation.
                wait_seconds = LONG_POLL_SECONDS if self._first_poll_done.is_set() else 0
                has_more = self._apply_page(await self._poll(self._position, wait_seconds))
                failure_count = 0
            except (HopsealError, LookupError, TypeError) as error:
                if not failure_count:
                    log.warning("No revocation feed, so a revoked token works here until it expires. %s", error)
                has_more = False
                failure_count += 1
                delay = compute_backoff(error, failure_count)
            if not has_more:
                self._first_poll_done.set()
                await asyncio.sleep(delay)

    def _apply_page(self, page: dict[str, Any]) -> bool:
        """Record the revocations and key changes in `page`. Return whether the broker has another page."""
        now = time.time()
        self._last_response_at = now
        while self._eviction_times_by_hop_id and next(iter(self._eviction_times_by_hop_id.values())) < now:
            self._eviction_times_by_hop_id.popitem(last=False)
        for entry in page["revoked"]:
            self._eviction_times_by_hop_id.setdefault(entry["jti"], now + REVOKED_CACHE_SECONDS)
            for watch in list(self._watches.get(entry["jti"], ())):
                self._notify_watch(watch)
        previous_kids = self._position.get("keys", "")
        if page["keys"] != previous_kids:
            self._on_keys_changed()
            self._notify_withdrawn_keys(set(previous_kids.split()) - set(page["keys"].split()))
        self._position = {"cursor": page["cursor"], "keys": page["keys"]}
        return bool(page["more"])

    def _notify_withdrawn_keys(self, withdrawn_kids: set[str]) -> None:
        # The broker has no record of a token that was forged with a leaked key, so the feed never lists it.
        if not withdrawn_kids:
            return
        for watch in self._list_watches():
            if watch.kid is None or watch.kid in withdrawn_kids:
                self._notify_watch(watch)

    async def _run_stream_expiry_loop(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            self._expire_streams()

    def _expire_streams(self) -> None:
        # Not inline in the loop, whose frame would keep the last watch, and so its task's messages, in memory.
        now = time.time()
        for watch in self._list_watches():
            if watch.is_stream and now >= self._compute_stream_deadline(watch.hop):
                self._notify_watch(watch)

    def _compute_stream_deadline(self, hop: Hop) -> float:
        feed_timeout = max(hop.expires_at - hop.issued_at, MIN_FEED_TIMEOUT_SECONDS)
        last_confirmed_at = max(self._last_response_at, hop.issued_at)
        return min(hop.chain_expires_at, last_confirmed_at + feed_timeout)


def _start_loop(run_loop: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
    # An empty context keeps the task from retaining the first request's context variables.
    return asyncio.create_task(supervise_loop(run_loop, log), context=contextvars.Context())
