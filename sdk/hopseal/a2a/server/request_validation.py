"""The checks that a request must pass before a2a-sdk acts on it."""

import asyncio
import contextlib
import functools
from collections import Counter
from collections.abc import AsyncIterator

from a2a.plugins.types import ServerRequest
from a2a.server.cluster import VersionedTaskStore
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.id_generator import IDGenerator
from a2a.types import (
    CancelTaskRequest,
    ListTasksRequest,
    SendMessageRequest,
    SubscribeToTaskRequest,
    Task,
    TaskPushNotificationConfig,
    TaskState,
)
from a2a.utils.constants import TERMINAL_TASK_STATES
from a2a.utils.errors import InvalidParamsError, TaskNotCancelableError, TaskNotFoundError, UnsupportedOperationError
from google.protobuf.json_format import MessageToDict, SerializeToJsonError

from hopseal.a2a.compatibility import STREAM_END
from hopseal.a2a.protocol import consent_extension
from hopseal.a2a.server import task_polling
from hopseal.a2a.server.call_context import Call, get_owner, get_request_state, get_token_source
from hopseal.a2a.server.cluster.task_registry import TaskRegistry
from hopseal.a2a.server.context_ownership import assign_or_verify_context_id
from hopseal.a2a.server.executor import Executor
from hopseal.a2a.server.message_deduplication import MessageDeduplicator
from hopseal.a2a.server.push_notifications import WebhookSender
from hopseal.a2a.server.quotas import QuotaEnforcer, Quotas
from hopseal.server.state_store import StateStore

MAX_REFERENCES = 100
MAX_PAGE_TOKEN_LENGTH = 1024
CANCEL_TIMEOUT_SECONDS = 14  # Longer than it takes to detect a dead worker.


def create_stream_call(events: AsyncIterator[Event]) -> Call:
    return lambda: anext(events, STREAM_END)


class RequestValidator:
    def __init__(
        self,
        executor: Executor,
        registry: TaskRegistry,
        task_store: VersionedTaskStore,
        state_store: StateStore,
        webhooks: WebhookSender | None,
        *,
        max_streams: int,
        quotas: Quotas,
        context_id_generator: IDGenerator | None,
    ) -> None:
        self._executor, self._registry, self._webhooks = executor, registry, webhooks
        self._task_store, self._state_store = task_store, state_store
        self._max_streams, self._context_id_generator = max_streams, context_id_generator
        self._quotas = QuotaEnforcer(quotas, state_store)
        self._stream_counts: Counter[str] = Counter()

    async def validate_request(self, request: ServerRequest) -> Call | None:
        """Raise to reject the request. Return the call that handles it, or None to leave that to a2a-sdk."""
        payload, context = request.payload, request.context
        if is_stream := request.method in ("send_message_streaming", "subscribe"):
            self._count_stream(context)
        match payload:
            case SendMessageRequest() if payload.message.message_id:
                return await self._deduplicate_and_validate(payload, context, is_stream=is_stream)
            case ListTasksRequest() if (
                len(payload.page_token) > MAX_PAGE_TOKEN_LENGTH
            ):  # a2a-sdk would parse it as JSON.
                raise InvalidParamsError(f"A pageToken has at most {MAX_PAGE_TOKEN_LENGTH} characters.")
            case TaskPushNotificationConfig() if self._webhooks:
                await self._get_owned_task(payload.task_id, context)
                await self._reserve_capacity(context, new_bytes=payload.ByteSize(), new_tasks=0)
                await self._webhooks.validate_config(payload, payload.task_id)
                await self._webhooks.bind(payload.task_id, payload, get_token_source(context).hop, get_owner(context))
            case CancelTaskRequest() if await self._is_open_elsewhere(payload.id, context):
                return await self._forward_cancellation(payload.id, context)
            case SubscribeToTaskRequest() if await self._is_open_elsewhere(payload.id, context):
                return create_stream_call(task_polling.poll_task_events(self._task_store, payload.id, context))
        return None

    def release_resources(self, context: ServerCallContext) -> None:
        state = get_request_state(context)
        # A message that has started may outlive its request, and then its execution releases the reservation.
        if state.reservation and not (state.deduplicator and state.deduplicator.has_run):
            state.reservation.release()
        if state.is_counted_as_stream:
            state.is_counted_as_stream = False
            self._stream_counts -= Counter([context.user.user_name])

    def _count_stream(self, context: ServerCallContext) -> None:
        state = get_request_state(context)
        if not state.is_counted_as_stream:
            if self._stream_counts[context.user.user_name] >= self._max_streams:
                raise UnsupportedOperationError(f"You have {self._max_streams} streams open. Close one, or poll.")
            self._stream_counts[context.user.user_name] += 1
            state.is_counted_as_stream = True

    async def _reserve_capacity(self, context: ServerCallContext, *, new_bytes: int, new_tasks: int) -> None:
        reservation = await self._quotas.reserve_capacity(get_owner(context), new_bytes=new_bytes, new_tasks=new_tasks)
        get_request_state(context).reservation = reservation

    async def _deduplicate_and_validate(
        self, request: SendMessageRequest, context: ServerCallContext, *, is_stream: bool
    ) -> Call | None:
        state = get_request_state(context)
        hop = get_token_source(context).hop
        deduplicator = MessageDeduplicator(request.message, get_owner(context), self._state_store, self._registry, hop)
        state.deduplicator = deduplicator
        is_claimed = await deduplicator.claim()
        if not is_claimed:
            self._count_stream(context)  # A repeated message waits as a stream does.
            is_claimed = await deduplicator.claim_if_abandoned()
        if is_claimed:
            state.rollbacks.append(deduplicator.release)
            await self._validate_message(request, context)
            return None
        if is_stream:
            return create_stream_call(deduplicator.replay_events(self._task_store, context))
        return functools.partial(deduplicator.get_original_result, self._task_store, context, request)

    async def _validate_message(self, request: SendMessageRequest, context: ServerCallContext) -> None:
        message = request.message
        await self._reserve_capacity(context, new_bytes=request.ByteSize(), new_tasks=0 if message.task_id else 1)
        try:
            MessageToDict(request)
        except ValueError, SerializeToJsonError:  # Once stored, it would break every listing of its owner's tasks.
            raise InvalidParamsError("The message holds a number that JSON cannot write, such as NaN.") from None
        if len(message.reference_task_ids) > MAX_REFERENCES:
            raise UnsupportedOperationError(f"A message may refer to at most {MAX_REFERENCES} tasks.")
        for task_id in dict.fromkeys(message.reference_task_ids):
            await self._get_owned_task(task_id, context)
        if self._webhooks and request.configuration.HasField("task_push_notification_config"):
            await self._webhooks.validate_config(request.configuration.task_push_notification_config, message.task_id)
        if message.task_id:
            await self._acquire_follow_up_lock(await self._get_owned_task(message.task_id, context), context)
        else:
            owner = get_owner(context)
            await assign_or_verify_context_id(
                message, owner, self._state_store, self._quotas, self._context_id_generator
            )

    async def _acquire_follow_up_lock(self, task: Task, context: ServerCallContext) -> None:
        """Accept at most one follow-up message for each interrupted status, across all workers."""
        if task.status.state in TERMINAL_TASK_STATES:
            raise UnsupportedOperationError(f"Task {task.id} is in terminal state: {TaskState.Name(task.status.state)}")
        is_idle = await self._executor.has_live_queue(task.id)
        if not is_idle and await self._registry.wait_for_previous_execution(task.id):
            entry = await self._registry.get_entry(task.id)
            is_left_open = entry and entry.deadline and entry.chain_id == get_token_source(context).chain_id
            get_request_state(context).is_task_left_open = bool(is_left_open)
            is_idle = (await self._get_owned_task(task.id, context)).status == task.status  # Else the lock is stale.
        is_acceptable = is_idle and self._executor.accepts_message(task, context)
        if not (is_acceptable and await self._registry.acquire_task_lock(task.id, task)):
            raise UnsupportedOperationError(
                "The task is running or waiting for an approval, and goes on by itself. Subscribe to it or cancel it."
            )
        get_request_state(context).rollbacks.append(functools.partial(self._registry.release_task_lock, task.id, task))

    async def _get_owned_task(self, task_id: str, context: ServerCallContext) -> Task:
        if (stored := await self._task_store.get(task_id, context)) is None:
            raise TaskNotFoundError
        return stored.task

    async def _is_open_elsewhere(self, task_id: str, context: ServerCallContext) -> bool:
        status = (await self._get_owned_task(task_id, context)).status
        return status.state not in TERMINAL_TASK_STATES and not await self._executor.has_live_queue(task_id)

    async def _forward_cancellation(self, task_id: str, context: ServerCallContext) -> Call | None:
        if await self._registry.get_entry(task_id):
            await self._registry.request_cancellation(task_id)
            return functools.partial(self._wait_for_cancellation, task_id, context)
        # With no entry, the task belongs to a worker that shares the task store but not the state store.
        status = (await self._get_owned_task(task_id, context)).status
        if status.state in TERMINAL_TASK_STATES or consent_extension.needs_input(status):
            return None
        raise TaskNotCancelableError("This worker does not run the task. Revoke its hop to stop it.")

    async def _wait_for_cancellation(self, task_id: str, context: ServerCallContext) -> Task:
        """a2a-sdk would store CANCELED at once, while the other worker could still redeem."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CANCEL_TIMEOUT_SECONDS):
                *_, last = [task async for task in task_polling.poll_task_versions(self._task_store, task_id, context)]
                return last
        raise TaskNotCancelableError("The worker that runs the task has not stopped it yet. Revoke its hop.")
