"""`Prefer: wait` (RFC 7240 §4.3) on a message that is to return immediately: the response has a quick task's result."""

import asyncio
import contextlib

from a2a.server.cluster.task_store import VersionedTaskStore
from a2a.server.context import ServerCallContext
from a2a.types import SendMessageRequest, Task
from a2a.utils.constants import INTERRUPTED_TASK_STATES, TERMINAL_TASK_STATES
from a2a.utils.task import apply_history_length

from hopseal.a2a.protocol.constants import WAIT_PREFERENCE

MAX_WAIT_SECONDS = 0.2  # Until it has the response, the caller does not know the task's ID.

_TERMINAL_OR_INTERRUPTED = TERMINAL_TASK_STATES | INTERRUPTED_TASK_STATES


class PreferWaitHandler:
    def __init__(self, store: VersionedTaskStore) -> None:
        self._store = store
        self._result_events: dict[str, asyncio.Event] = {}

    def observe_task(self, task: Task) -> None:
        """Call this with each task as it is stored."""
        if task.status.state in _TERMINAL_OR_INTERRUPTED and (result_event := self._result_events.get(task.id)):
            result_event.set()

    async def wait_for_result(self, task: Task, request: SendMessageRequest, context: ServerCallContext) -> Task:
        if (
            task.status.state in _TERMINAL_OR_INTERRUPTED
            or context.state.get("headers", {}).get("prefer") != WAIT_PREFERENCE
        ):
            return task
        result_event = self._result_events.setdefault(task.id, asyncio.Event())
        try:
            stored = await self._store.get(task.id, context)
            if stored and stored.task.status.state not in _TERMINAL_OR_INTERRUPTED:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(result_event.wait(), MAX_WAIT_SECONDS)
                stored = await self._store.get(task.id, context)
        finally:
            self._result_events.pop(task.id, None)
        return apply_history_length(stored.task, request.configuration) if stored else task
