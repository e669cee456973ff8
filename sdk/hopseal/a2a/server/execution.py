"""One call of an executor's `execute`: the queue that it writes to, and the finalization of its task."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from a2a.server.agent_execution import RequestContext
from a2a.server.events import Event, EventQueue
from a2a.types import Message, Task, TaskArtifactUpdateEvent, TaskState, TaskStatus, TaskStatusUpdateEvent
from a2a.utils.constants import TERMINAL_TASK_STATES
from google.protobuf.struct_pb2 import Struct

from hopseal.a2a.compatibility import close_event_queue
from hopseal.a2a.protocol import consent_extension
from hopseal.a2a.server import terminal_statuses
from hopseal.a2a.server.artifact_signing import ArtifactSigningQueue
from hopseal.a2a.server.call_context import get_owner
from hopseal.cancellation import run_uncancellable
from hopseal.client.token_source import TokenSource
from hopseal.server.call_scope import CallScope
from hopseal.server.operation_log import OperationLog
from hopseal.server.state_store import StateUnavailable
from hopseal.server.task_state import TaskAuthorizationState
from hopseal.wire.constants import RECONNECT_TIMEOUT_SECONDS
from hopseal.wire.tokens import Notice

QUEUE_RELEASE_SECONDS = 0.05
STORE_RETRY_SECONDS = 0.5


def build_status_event(
    task_id: str, context_id: str, status: TaskStatus, metadata: Struct | None = None
) -> TaskStatusUpdateEvent:
    event = TaskStatusUpdateEvent(task_id=task_id, context_id=context_id, status=status, metadata=metadata or None)
    event.status.timestamp.GetCurrentTime()
    if event.status.HasField("message"):
        event.status.message.task_id, event.status.message.context_id = task_id, context_id
    return event


class CheckpointStore(Protocol):
    async def save_execution(self, execution: Execution) -> None: ...

    async def save_result(self, execution: Execution, record_id: str, result: str) -> None: ...

    async def load_result(self, record_id: str) -> str | None: ...


class _RedirectableQueue(EventQueue):
    def __init__(self, target: EventQueue) -> None:
        self.target = target

    async def enqueue_event(self, event: Event) -> None:
        await self.target.enqueue_event(event)


class Execution(EventQueue):
    """Merges an executor's events with Hopseal's into one valid task, and forwards them to a2a-sdk's queue.

    It is the TaskObserver of its CallScope.
    """

    def __init__(
        self,
        context: RequestContext,
        queue: EventQueue,
        token_source: TokenSource,
        state: TaskAuthorizationState,
        operation_log: OperationLog,
        pause_seconds: float,
    ) -> None:
        self._a2a_queue = queue
        self._output = _RedirectableQueue(queue)
        self._queue = ArtifactSigningQueue(
            self._output, context.current_task, token_source.agent.key, token_source.hop.chain_id
        )
        self.state = state
        self.scope = CallScope(token_source, state, self, operation_log)
        self.checkpoint_store: CheckpointStore | None = None  # Set while this worker holds the task in the registry.
        self.executor_task: asyncio.Task[None] | None = None  # The author's `execute`, until it has returned.
        self.supervisor_task: asyncio.Task[Any] | None = None  # Awaits `executor_task`. A shutdown cancels it.
        self.is_cancelled = False
        self.finalization: asyncio.Task[None] | None = None
        self.has_task = context.current_task is not None
        self.deadline: float | None = None  # While it waits for its caller's next message.
        self.owner = get_owner(context.call_context)
        self.hop_id = token_source.hop.id
        self.save_lock = asyncio.Lock()
        self.used_at = time.monotonic()
        self.context = context
        self._pause_seconds = pause_seconds
        self._ids: dict[str, Any] = {"task_id": context.task_id, "context_id": context.context_id}
        self._status = TaskStatus(state=TaskState.TASK_STATE_WORKING)  # The executor's latest, which a pause hides.
        self._notices: list[Notice] = []
        self._is_pause_restored = False  # The stored task is paused, and no operation has published its notices yet.
        self._is_abandoned = False
        self.is_reassigned = False
        self._last_message: Message | None = None

    @property
    def is_evictable(self) -> bool:
        """A task whose callees wait for input stays in memory, so that its cancellation can reach them."""
        is_idle = not (self.executor_task or self.finalization or self.state.awaiting_input)
        return is_idle and self.has_task and consent_extension.needs_input(self._status)

    @property
    def is_paused(self) -> bool:
        return bool(self._notices)

    @property
    def is_resumable(self) -> bool:
        return self.scope.operation_log.is_durable and self.executor_task is not None and not self.is_cancelled

    def is_suspended(self) -> bool:
        if self.finalization or not self.scope.operation_log.is_durable:
            return False
        return self.is_reassigned or (self.supervisor_task is not None and self.supervisor_task.cancelling() > 0)

    async def restore_task(self, stored_task: Task) -> None:
        """Continue `stored_task`, without the artifacts that the interrupted execution added and this one will."""
        self.has_task = True
        self._is_pause_restored = bool(consent_extension.list_unverified_tokens(stored_task.status, "notices"))
        initial_artifacts = list(self.context.current_task.artifacts) if self.context.current_task else []
        if list(stored_task.artifacts) != initial_artifacts:
            stored_task.ClearField("artifacts")
            stored_task.artifacts.extend(initial_artifacts)
            await self._output.enqueue_event(stored_task)

    def redirect_events(self, queue: EventQueue) -> None:
        """An executor may have retained its queue, to update the task after `execute` has returned."""
        self._output.target = queue

    async def release_queue(self) -> None:
        if self.scope.operation_log.is_resumed:  # Its queue is not a2a-sdk's.
            return
        await close_event_queue(self._a2a_queue)
        # a2a-sdk notices the closed queue a few loop iterations later. Until then it would queue a follow-up there.
        await asyncio.sleep(QUEUE_RELEASE_SECONDS)

    async def enqueue_event(self, event: Event) -> None:
        if self.finalization or self.is_suspended():
            return
        match event:
            case Message() if self.has_task and self.executor_task:
                await self._record_message(event)
            case Message():
                await self._complete_with_message(event)
            case Task():
                await self._apply_task_event(event)
            case TaskStatusUpdateEvent():
                await self.update(event.status, event.metadata)
            case _:
                await self._ensure_task()
                await self._queue.enqueue_event(event)

    async def _record_message(self, message: Message) -> None:
        """Once a task exists, a message may be progress or the result. Only the end of `execute` shows which."""
        self._last_message = Message()
        self._last_message.CopyFrom(message)
        state = self._status.state if consent_extension.needs_input(self._status) else TaskState.TASK_STATE_WORKING
        await self.update(TaskStatus(state=state, message=message))

    async def _complete_with_message(self, message: Message) -> None:
        await self.end(
            consent_extension.strip_extension_data(TaskStatus(state=TaskState.TASK_STATE_COMPLETED, message=message)),
            message,
        )

    async def _apply_task_event(self, task: Task) -> None:
        if not self.has_task:
            await self._ensure_task(task)
            if task.status.state > TaskState.TASK_STATE_SUBMITTED:
                await self.update(task.status)
        elif task != self.context.current_task:  # Executors often send back the task that they were given.
            for artifact in task.artifacts:
                await self._queue.enqueue_event(TaskArtifactUpdateEvent(**self._ids, artifact=artifact))
            has_started = task.status.state > TaskState.TASK_STATE_SUBMITTED
            await self.update(task.status if has_started else self._status, task.metadata)

    async def update(self, status: TaskStatus, metadata: Struct | None = None) -> None:
        status = consent_extension.strip_extension_data(status)
        if status.state in TERMINAL_TASK_STATES:
            await self.end(status, metadata=metadata)
            return
        self._status = status
        self.deadline = time.time() + self._pause_seconds if consent_extension.needs_input(status) else None
        if metadata:  # Only a status update can carry it.
            self._is_pause_restored = False
        if not (self._notices or self._is_pause_restored):
            await self._publish(status, metadata)
        elif metadata:
            await self._publish(consent_extension.build_paused_status(self._notices), metadata)

    async def save_checkpoint(self) -> None:
        if store := self.checkpoint_store:
            await self._retry_during_outage(lambda: run_uncancellable(store.save_execution(self)))

    async def save_result(self, record_id: str, result: str) -> None:
        if store := self.checkpoint_store:
            await self._retry_during_outage(lambda: store.save_result(self, record_id, result))

    async def load_result(self, record_id: str) -> str | None:
        store = self.checkpoint_store
        return await self._retry_during_outage(lambda: store.load_result(record_id)) if store else None

    async def _retry_during_outage[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        """A resumable execution waits for its state store, as it does for a callee. Any other fails at once."""
        deadline = time.monotonic() + RECONNECT_TIMEOUT_SECONDS
        while True:
            try:
                return await attempt()
            except StateUnavailable:
                if not self.is_resumable or self.scope.is_stopped or time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(STORE_RETRY_SECONDS)

    async def on_notices_changed(self, notices: list[Notice]) -> None:
        if (notices != self._notices or self._is_pause_restored) and not self.finalization:
            self._is_pause_restored = False
            self._notices = notices
            await self._publish(consent_extension.build_paused_status(notices) if notices else self._status)

    def abandon(self, *, is_reassigned: bool = False) -> None:
        """Stop without publishing further events, because the task is no longer assigned to this execution."""
        self._is_abandoned = True
        self.is_reassigned |= is_reassigned
        if self.executor_task and not self.finalization:
            self.scope.stop()
            self.executor_task.cancel()

    async def finish(self) -> None:
        """End the operations that `execute` left outstanding when it returned. The task itself may stay open."""
        if self.finalization is None and self._last_message and not consent_extension.needs_input(self._status):
            await self._complete_with_message(self._last_message)
        if self.finalization is None:
            await self.scope.close(is_task_ending=not self.has_task)
            await self.on_notices_changed([])
            self.deadline = self.deadline or time.time() + self._pause_seconds  # Only a message can continue it.
        if self.finalization:
            await run_uncancellable(self.finalization)

    async def end(
        self,
        status: TaskStatus,
        reply: Message | None = None,
        *,
        metadata: Struct | None = None,
        before_revocation: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """End the task, unless it is already ending. `status` is published after the task's tokens are revoked."""
        if self.is_suspended():
            return
        if self.finalization is None:
            self.scope.stop()
            self.finalization = asyncio.create_task(self._finalize(status, reply, metadata, before_revocation))
        await run_uncancellable(self.finalization)

    async def _finalize(
        self,
        status: TaskStatus,
        reply: Message | None,
        metadata: Struct | None,
        before_revocation: Callable[[], Awaitable[None]] | None,
    ) -> None:
        if before_revocation:
            await before_revocation()
        is_revoked = await self.scope.close(is_completed=status.state == TaskState.TASK_STATE_COMPLETED)
        if not is_revoked and status.state != TaskState.TASK_STATE_COMPLETED:
            status = terminal_statuses.mark_unconfirmed(status)
        if reply and not self.has_task and not self.state.receipts:
            await self._queue.enqueue_event(reply)
        else:
            await self._publish(consent_extension.attach_receipts(status, self.state.receipts.values()), metadata)

    async def _ensure_task(self, draft: Task | None = None) -> None:
        if not self.has_task:
            self.has_task = True
            task = Task(history=[self.context.message] if self.context.message else [])
            if draft:
                task.CopyFrom(draft)
            task.id, task.context_id = self.context.task_id or "", self.context.context_id or ""
            if task.status.state != TaskState.TASK_STATE_SUBMITTED:
                task.status.CopyFrom(TaskStatus(state=TaskState.TASK_STATE_SUBMITTED))
            await self._queue.enqueue_event(task)

    async def _publish(self, status: TaskStatus, metadata: Struct | None = None) -> None:
        if self._is_abandoned or self.is_suspended():
            return
        await self._ensure_task()
        await self._queue.enqueue_event(build_status_event(**self._ids, status=status, metadata=metadata))
