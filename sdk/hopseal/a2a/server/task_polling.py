"""Polls the task store, for a request that a2a-sdk has no live events for."""

import asyncio
import time
from collections.abc import AsyncGenerator, Collection
from typing import Any

from a2a.server.cluster.task_store import VersionedTaskStore
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.types import Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent
from a2a.utils.constants import TERMINAL_TASK_STATES
from a2a.utils.errors import TaskNotFoundError

POLL_INTERVAL_SECONDS = 0.2
MAX_POLL_INTERVAL_SECONDS = 2


async def poll_task_versions(
    store: VersionedTaskStore, task_id: str, context: ServerCallContext
) -> AsyncGenerator[Task]:
    """Yield the task, and again after each change, until its state is terminal."""
    previous = None
    while True:
        started_at = time.thread_time()
        if (stored := await store.get(task_id, context)) is None:
            raise TaskNotFoundError
        has_changed = stored.task != previous
        # A large task is read less often, so that following it takes a small share of the event loop.
        poll_interval = min(
            max(POLL_INTERVAL_SECONDS, 50 * (time.thread_time() - started_at)), MAX_POLL_INTERVAL_SECONDS
        )
        if has_changed:
            previous = stored.task
            yield previous
        if stored.task.status.state in TERMINAL_TASK_STATES:
            return
        await asyncio.sleep(poll_interval)


async def poll_task_events(
    store: VersionedTaskStore, task_id: str, context: ServerCallContext, *, until: Collection[int] = ()
) -> AsyncGenerator[Event]:
    previous = None
    async for task in poll_task_versions(store, task_id, context):
        ids: dict[str, Any] = {"task_id": task.id, "context_id": task.context_id}
        if previous is None:
            yield task
        else:
            for artifact in (artifact for artifact in task.artifacts if artifact not in previous.artifacts):
                yield TaskArtifactUpdateEvent(**ids, artifact=artifact)
            if task.status != previous.status:
                yield TaskStatusUpdateEvent(**ids, status=task.status, metadata=task.metadata or None)
        previous = task
        if task.status.state in until:
            return
