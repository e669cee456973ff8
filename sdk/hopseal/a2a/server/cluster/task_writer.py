"""Updates to a task that a2a-sdk does not hold in this worker's memory."""

import asyncio
from typing import cast

from a2a.plugins import PluginManager
from a2a.server.cluster import VersionedTaskStore
from a2a.server.context import ServerCallContext
from a2a.server.events import Event, EventQueue
from a2a.server.routes.common import StarletteUser
from a2a.server.tasks import PushNotificationSender, TaskManager
from a2a.types import Message, Task
from a2a.utils.constants import TERMINAL_TASK_STATES
from starlette.authentication import BaseUser

from hopseal.server.state_store import Owner


def build_call_context(owner: Owner) -> ServerCallContext:
    return ServerCallContext(user=StarletteUser(cast(BaseUser, owner)))


class TaskWriter(EventQueue):
    """Stores one owner's events and notifies plugins and webhooks, as a2a-sdk's event consumer would."""

    def __init__(
        self,
        context: ServerCallContext,
        store: VersionedTaskStore,
        plugins: PluginManager,
        webhooks: PushNotificationSender | None,
    ) -> None:
        self._context = context
        self._store = store
        self._plugins = plugins
        self._webhooks = webhooks
        self._lock = asyncio.Lock()

    async def enqueue_event(self, event: Event) -> None:
        """A Task creates or replaces the stored task. Nothing changes a task whose state is terminal."""
        if isinstance(event, Message):
            raise TypeError("A stored task takes status and artifact updates, not Message.")
        task_id = event.id if isinstance(event, Task) else event.task_id
        async with self._lock:
            manager = TaskManager(self._store, self._context, task_id, event.context_id, None, self._plugins)
            task = await manager.get_task()
            is_writable = task.status.state not in TERMINAL_TASK_STATES if task else isinstance(event, Task)
            if not is_writable:
                return
            await manager.save_task_event(event)
            if self._webhooks:
                await self._webhooks.send_notification(task_id, event)
