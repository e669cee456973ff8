"""Runs `execute` again for a task whose worker stopped or died."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from a2a.server.agent_execution import RequestContextBuilder
from a2a.server.context import ServerCallContext
from a2a.server.events import Event, EventQueue
from a2a.types import Message, Task, TaskStatus

from hopseal.a2a.server import terminal_statuses
from hopseal.a2a.server.cluster.resume_state import Checkpoint
from hopseal.a2a.server.cluster.task_registry import RegistryEntry, TaskRegistry
from hopseal.a2a.server.cluster.task_writer import build_call_context
from hopseal.a2a.server.execution import Execution
from hopseal.a2a.server.executor import Executor
from hopseal.a2a.server.message_deduplication import MessageDeduplicator
from hopseal.client.agent import Agent
from hopseal.client.token_source import TokenSource
from hopseal.errors import BrokerError
from hopseal.server.state_store import StateStore
from hopseal.server.task_state import TaskAuthorizationState

log = logging.getLogger(__name__)

MAX_RESUME_COUNT = 5
# A task that has been resumed this often may be what crashes its workers. Such tasks start one at a time, so that
# the others do not reach MAX_RESUME_COUNT with it.
ISOLATION_RESUME_COUNT = 2
START_TIMEOUT_SECONDS = 1
ISOLATED_START_TIMEOUT_SECONDS = 300  # It runs alone until it ends or waits, or for this long.
START_POLL_SECONDS = 0.02


class _ResumedQueue(EventQueue):
    """No request awaits a resumed execution, so its reply is stored for the caller's repeated message."""

    def __init__(self, task_writer: EventQueue, deduplicator: MessageDeduplicator) -> None:
        self._task_writer = task_writer
        self._deduplicator = deduplicator

    async def enqueue_event(self, event: Event) -> None:
        if isinstance(event, Message):
            await self._deduplicator.record_outcome(event)
        else:
            await self._task_writer.enqueue_event(event)


class TaskResumer:
    def __init__(
        self,
        agent: Agent,
        executor: Executor,
        registry: TaskRegistry,
        state_store: StateStore,
        context_builder: RequestContextBuilder,
        create_writer: Callable[[ServerCallContext], EventQueue],
    ) -> None:
        self._agent = agent
        self._executor = executor
        self._registry = registry
        self._state_store = state_store
        self._context_builder = context_builder
        self._create_writer = create_writer

    async def resume_task(
        self, task_id: str, entry: RegistryEntry, checkpoint: Checkpoint, stored_task: Task | None
    ) -> TaskStatus | None:
        """Return None once the task runs here, or else the status with which it must end. Raise to retry later."""
        operation_log = checkpoint.operation_log
        if operation_log.resume_count >= MAX_RESUME_COUNT:
            log.error("Task %s is not resumed: its last %d workers died while running it", task_id, MAX_RESUME_COUNT)
            return terminal_statuses.build_crash_loop_status(MAX_RESUME_COUNT)
        stored_request = await self._registry.resume_store.load_request(operation_log)
        if stored_request is None:
            return terminal_statuses.build_expired_status()
        token_source = TokenSource.restore(self._agent, checkpoint.hop_token, checkpoint.lease)
        if status := await _find_reason_to_end(token_source):
            return status

        owner, message = entry.get_owner(), stored_request.request.message
        deduplicator = MessageDeduplicator(message, owner, self._state_store, self._registry, token_source.hop)
        if not await deduplicator.bind_to_task(task_id):
            return terminal_statuses.build_interrupted_status()
        call_context = build_call_context(owner)
        call_context.state["auth"] = token_source
        call_context.tenant = stored_request.request.tenant
        call_context.requested_extensions = set(stored_request.requested_extensions)
        context = await self._context_builder.build(
            context=call_context,
            params=stored_request.request,
            task_id=task_id,
            context_id=message.context_id,
            task=stored_request.initial_task,
        )

        state = TaskAuthorizationState(task_id)
        entry.restore_state(state, claimed_tokens=[checkpoint.lease or "", *operation_log.list_tokens_in_flight()])
        operation_log.resume_count += 1
        is_isolated = operation_log.resume_count > ISOLATION_RESUME_COUNT
        queue = _ResumedQueue(self._create_writer(call_context), deduplicator)
        execution = await self._executor.resume_execution(context, queue, state, operation_log, stored_task)
        log.info("Resumed task %s in chain %s", task_id, token_source.chain_id)
        await _wait_until_started(execution, is_isolated=is_isolated)
        return None


async def _find_reason_to_end(token_source: TokenSource) -> TaskStatus | None:
    """Ask the broker, because this worker's revocation feed may not have caught up."""
    if time.time() >= token_source.hop.chain_expires_at:
        return terminal_statuses.build_expired_status()
    try:
        await token_source.require_live()
    except BrokerError as error:
        if error.answer.get("reason") == "revoked":
            return terminal_statuses.build_revoked_status()
        if error.code == "invalid_request":
            return terminal_statuses.build_expired_status()
        raise  # Such as invalid_client after a deploy with the wrong key, which the next deploy can correct.
    return None


async def _wait_until_started(execution: Execution, *, is_isolated: bool) -> None:
    """Delay the next task, so that thousands do not contact the broker and their callees at once."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(ISOLATED_START_TIMEOUT_SECONDS if is_isolated else START_TIMEOUT_SECONDS):
            while execution.executor_task and execution.scope.operation_log.resume_count:
                if execution.is_paused and not is_isolated:
                    return
                await asyncio.sleep(START_POLL_SECONDS)
