"""Keeps a RemoteTask up to date, by subscription and polling."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from typing import cast

from a2a.types import GetTaskRequest, StreamResponse, SubscribeToTaskRequest

from hopseal.a2a.client.buffering import StreamBuffered, read_event, read_first_event
from hopseal.a2a.client.connection import CalleeConnection, CalleeUnreachable
from hopseal.a2a.client.remote_task import RemoteTask
from hopseal.errors import BrokerUnavailable, HopsealError

# After this long with no event the task is polled, which also detects a revoked or expired chain.
IDLE_TIMEOUT_SECONDS = 60
CALLEE_OUTAGE_SECONDS = 10
BROKER_OUTAGE_SECONDS = 600
MAX_POLL_INTERVAL_SECONDS = 2
RESUBSCRIBE_DELAY_SECONDS = 60  # How long to poll instead, after a stream was found to be buffered.


class TaskWatcher:
    def __init__(self, connection: CalleeConnection, task: RemoteTask) -> None:
        self._connection = connection
        self._task = task
        self._resubscribe_at = 0.0

    async def watch_task(self) -> AsyncGenerator[None]:
        """Yield whenever the task may have changed, until it ends or needs input.

        Raises CalleeUnreachable or BrokerUnavailable when an outage exceeds its timeout.
        """
        poll_interval = 0.0
        outage_deadlines: dict[type[HopsealError], float] = {}
        while not (self._task.has_ended or self._task.needs_input):
            yield
            await asyncio.sleep(poll_interval)
            poll_interval = min(poll_interval * 2 + 0.05, MAX_POLL_INTERVAL_SECONDS)
            if self._can_subscribe() and not outage_deadlines:
                async with contextlib.aclosing(self._stream_events()) as events:
                    async for _ in events:
                        yield
            try:
                # Only the stored task is authoritative: a stream can break, omit the last event or repeat a chunk.
                await self._poll_task()
                outage_deadlines.clear()
            except (BrokerUnavailable, CalleeUnreachable) as error:
                if isinstance(error, BrokerUnavailable):
                    outage_deadlines.pop(CalleeUnreachable, None)  # The callee cannot be called without the broker.
                    await asyncio.sleep(error.retry_after)
                now = time.monotonic()
                deadline = outage_deadlines.setdefault(type(error), now + self._get_outage_timeout(error))
                if now > deadline:
                    raise

    def _can_subscribe(self) -> bool:
        card = self._connection.card
        return card is not None and card.capabilities.streaming and time.monotonic() >= self._resubscribe_at

    def _get_outage_timeout(self, error: HopsealError) -> float:
        if isinstance(error, CalleeUnreachable):
            connection = self._connection
            return connection.reconnect_timeout if connection.should_wait_for_callee else CALLEE_OUTAGE_SECONDS
        # Once the broker recovers, the user can still decide any approval that has not expired.
        pending_seconds = max((notice.expires_at - time.time() for notice in self._task.notices), default=0)
        return BROKER_OUTAGE_SECONDS + max(pending_seconds, 0)

    async def _poll_task(self) -> None:
        async with self._connection.open_client() as client:
            await self._task.apply_snapshot(await client.get_task(GetTaskRequest(id=self._task.id)))

    async def _stream_events(self) -> AsyncGenerator[None]:
        try:
            async with self._connection.open_client(streaming=True, read_timeout=IDLE_TIMEOUT_SECONDS + 5) as client:
                stream = client.subscribe(SubscribeToTaskRequest(id=self._task.id))
                async with contextlib.aclosing(cast(AsyncGenerator[StreamResponse], stream)) as events:
                    event = await read_first_event(events)
                    while event:
                        should_poll = await self._task.apply_event(event)
                        if should_poll:
                            return
                        yield
                        question = self._task.answered_question
                        timeout = question.remaining_seconds if question else IDLE_TIMEOUT_SECONDS
                        event = await read_event(events, timeout)
        except StreamBuffered:
            self._resubscribe_at = time.monotonic() + RESUBSCRIBE_DELAY_SECONDS
        except HopsealError:
            return  # The poll that follows raises the error if it persists.
