"""The clients' requests and the brokers' responses, ordered by one logical clock."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Call:
    """One attempt at an operation. If `status` is None, the broker may or may not have applied it."""

    operation: str
    lineage: tuple[str, ...]  # The IDs that it depends on: the chain, each token, then any approval.
    sent_at: int
    key: str | None = None  # A request_key or an idempotency_key.
    amount: int = 0  # In cents: a start's budget, or a payment.
    responded_at: int | None = None
    status: int | None = None
    body: dict = field(default_factory=dict)


class History:
    def __init__(self):
        self.calls, self.counts = [], Counter()
        self.server_errors = []
        self._clock = itertools.count()

    def record_request(self, operation, lineage, **attributes):
        self.calls.append(Call(operation, lineage, next(self._clock), **attributes))
        return self.calls[-1]

    def record_response(self, call, status, body):
        call.responded_at, call.status, call.body = next(self._clock), status, body
        self.counts[f"{call.operation} {status}"] += 1
        if body.get("reason"):
            self.counts[body["reason"]] += 1

    def list_acknowledged(self, *operations):
        return [call for call in self.calls if call.operation in operations and call.status == 200]

    async def wait_for_count(self, name, count):
        """Waits on event counts instead of elapsed time, so that a slow machine only makes the test longer."""
        try:
            async with asyncio.timeout(90):
                while self.counts[name] < count:
                    await asyncio.sleep(0.005)
        except TimeoutError:
            raise AssertionError(f"Timed out waiting for {count} × {name}: {dict(self.counts)}") from None

    async def wait_for_increase(self, name, count):
        await self.wait_for_count(name, self.counts[name] + count)
