"""Rate and concurrency limits. Each worker enforces its own, in bounded memory."""

import asyncio
import ipaddress
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from hopseal_broker.errors import SlowDown

MAX_SOURCES = 20_000
MAX_CONCURRENT_WRITES = 64  # A quarter of group_commit.MAX_BATCH_SIZE, so one agent cannot fill a batch.
MAX_WAITING_WRITES = 4096
MAX_LONG_POLLS = 10_000


class RateLimiter:
    """A token bucket for each source. Past `MAX_SOURCES`, the least recently used is evicted, which refills it."""

    def __init__(self, *, burst_seconds: float) -> None:
        self._burst_seconds = burst_seconds
        self._full_at: OrderedDict[str, float] = OrderedDict()

    def try_acquire(self, source: str, *, per_second: float) -> bool:
        now = time.monotonic()
        full_at = max(self._full_at.pop(source, now), now)
        is_allowed = full_at - now + 1 / per_second <= self._burst_seconds
        self._full_at[source] = full_at + 1 / per_second if is_allowed else full_at
        if len(self._full_at) > MAX_SOURCES:
            self._full_at.popitem(last=False)
        return is_allowed

    def refund(self, source: str, *, per_second: float) -> None:
        if source in self._full_at:
            self._full_at[source] -= 1 / per_second


class WriteConcurrencyLimiter:
    """Limits one agent's concurrent writes, so that its backlog does not delay other agents in the group commit."""

    def __init__(self) -> None:
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_WRITES)
        self._waiting_count = 0

    async def __aenter__(self) -> None:
        if self._waiting_count >= MAX_WAITING_WRITES:
            raise SlowDown(f"This agent has {MAX_WAITING_WRITES} requests waiting. Send fewer at once.")
        self._waiting_count += 1
        try:
            await self._semaphore.acquire()
        finally:
            self._waiting_count -= 1

    async def __aexit__(self, *_: object) -> None:
        self._semaphore.release()


class RequestLimits:
    """The limits for each agent and each client address. Exceeding one raises SlowDown."""

    def __init__(self) -> None:
        self._agents = RateLimiter(burst_seconds=2)
        self._addresses = RateLimiter(burst_seconds=10)
        self._write_limiters: dict[str, WriteConcurrencyLimiter] = {}
        self._long_poll_counts: Counter[str] = Counter()

    def check_agent_rate(self, agent_id: str, *, per_second: int) -> None:
        if not self._agents.try_acquire(agent_id, per_second=per_second):
            description = f"{agent_id} exceeded agent_rate, {per_second} requests a second. Reduce the request rate."
            raise SlowDown(description)

    def refund_agent(self, agent_id: str, *, per_second: int) -> None:
        self._agents.refund(agent_id, per_second=per_second)

    def check_address_rate(self, address: str | None, *, per_second: int) -> None:
        if not self._addresses.try_acquire(_get_network_key(address or ""), per_second=per_second):
            description = f"This address exceeded {per_second} unauthenticated requests a second. Try again shortly."
            raise SlowDown(description)

    @contextmanager
    def track_long_poll(self, agent_id: str) -> Iterator[None]:
        if self._long_poll_counts[agent_id] >= MAX_LONG_POLLS:
            raise SlowDown(f"This agent has {MAX_LONG_POLLS} long polls open. Wait for one to complete.")
        self._long_poll_counts[agent_id] += 1
        try:
            yield
        finally:
            self._long_poll_counts[agent_id] -= 1

    def get_write_limiter(self, agent_id: str) -> WriteConcurrencyLimiter:
        if agent_id not in self._write_limiters:
            self._write_limiters[agent_id] = WriteConcurrencyLimiter()
        return self._write_limiters[agent_id]


def _get_network_key(address: str) -> str:
    """Returns the bucket key: the IPv4 address, the IPv6 /64 prefix, or "" if a proxy forwarded an invalid address."""
    try:
        ip_address = ipaddress.ip_address(address)
    except ValueError:
        return ""
    if isinstance(ip_address, ipaddress.IPv6Address):
        return str(ip_address.ipv4_mapped or ip_address.packed[:8].hex())
    return address
