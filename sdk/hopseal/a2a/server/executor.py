"""The wrapper that gives an ordinary AgentExecutor its caller, and owns the task's cancellation and failure."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.context import ServerCallContext
from a2a.server.events import Event, EventQueue
from a2a.types import Task, TaskState, TaskStatus
from a2a.utils.constants import TERMINAL_TASK_STATES
from a2a.utils.errors import UnsupportedOperationError

from hopseal.a2a.client.outgoing_messages import track_inbound_messages
from hopseal.a2a.protocol import consent_extension
from hopseal.a2a.server import terminal_statuses
from hopseal.a2a.server.call_context import get_request_state, get_token_source
from hopseal.a2a.server.cluster.task_registry import TaskRegistry
from hopseal.a2a.server.execution import Execution
from hopseal.client.token_source import TokenSource
from hopseal.server.caller import use_call_scope
from hopseal.server.operation_log import OperationLog
from hopseal.server.state_store import StateUnavailable
from hopseal.server.task_state import TaskAuthorizationState

log = logging.getLogger(__name__)

STOP_TIMEOUT_SECONDS = 5  # How long a cancellation waits for the author's code.
PAUSE_SECONDS = 3600
EVICT_AFTER_IDLE_SECONDS = 3
STORE_TIMEOUT_SECONDS = 60


class _DiscardingQueue(EventQueue):
    async def enqueue_event(self, event: Event) -> None:
        """The SDK publishes the terminal status itself, after it has revoked what the task issued."""


class Executor(AgentExecutor):
    """Wraps an `AgentExecutor`, so that `hopseal.caller()` works in its `execute`.

    It publishes pauses, signs artifacts, and revokes a task's tokens before it publishes the terminal status. Pass it
    to the request handler and to `Plugin`. Only `execute` and `cancel` are public.

    Args:
        executor: The agent's own executor. Its `cancel` is called for clean-up only.
        pause_seconds: How long a task may wait for its caller's next message before it fails.
        resume: As for `serve`. Also pass it to `card_modifier`.
    """

    def __init__(self, executor: AgentExecutor, *, pause_seconds: float = PAUSE_SECONDS, resume: bool = False) -> None:
        self.is_resumable = resume
        self.registry: TaskRegistry | None = None  # Plugin sets it.
        self._executor = executor
        self._pause_seconds = pause_seconds
        self._executions: dict[str, Execution] = {}  # The latest execution of each open task that is in memory.
        self._unwatch: dict[str, Callable[[], None]] = {}
        self._background_tasks: set[asyncio.Task[None]] = set()
        self._resumed_supervisors: set[asyncio.Task[None]] = set()
        self._releases: dict[str, asyncio.Task[None]] = {}

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        """Run the wrapped `execute` for the verified caller. An exception from it becomes a terminal status."""
        # a2a-sdk queues a message that arrives during an execution, and delivers it even if that one ends the task.
        if context.current_task and not self.accepts_message(context.current_task, context.call_context):
            return
        is_restored = context.current_task is not None and context.task_id not in self._executions
        execution = self._create_execution(context, event_queue, OperationLog(is_durable=self.is_resumable))
        self._start_executor(execution, self._begin_execution(execution, restore_state=is_restored))
        await self._supervise_execution(execution)

    async def resume_execution(
        self,
        context: RequestContext,
        queue: EventQueue,
        state: TaskAuthorizationState,
        operation_log: OperationLog,
        stored_task: Task | None,
    ) -> Execution:
        """Assign an interrupted task to this worker, and run `execute` again in the background."""
        assert self.registry is not None  # noqa: S101 - only the plugin, which sets it, calls this
        execution = self._register_execution(
            context, queue, get_token_source(context.call_context), state, operation_log
        )
        is_assigned = asyncio.Event()
        self._start_executor(execution, is_assigned.wait())
        supervisor = execution.supervisor_task = asyncio.create_task(self._supervise_execution(execution))
        self._resumed_supervisors.add(supervisor)
        supervisor.add_done_callback(self._resumed_supervisors.discard)
        try:
            await self.registry.acquire_task(execution, restore_state=False)
            if stored_task:
                await execution.restore_task(stored_task)
        except BaseException:
            self.abandon_execution(execution, is_reassigned=True)
            raise
        is_assigned.set()
        return execution

    async def aclose(self) -> None:
        """Suspend the resumed executions, as a2a-sdk's shutdown does the others, and finish any clean-up."""
        for supervisor in self._resumed_supervisors:
            supervisor.cancel()
        if pending := self._resumed_supervisors | self._background_tasks:
            await asyncio.wait(pending, timeout=STOP_TIMEOUT_SECONDS)

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        """Stop the wrapped `execute`, cancel its callees and approvals, and then publish CANCELED."""
        execution = self._executions.get(context.task_id or "")
        if execution is None or not (execution.executor_task or execution.finalization):
            execution = self._create_execution(context, event_queue, OperationLog(is_durable=False))
        await self._end_execution(execution, context, terminal_statuses.build_cancelled_status())

    def has_execution(self, task_id: str) -> bool:
        return task_id in self._executions

    async def is_running_here(self, task_id: str) -> bool:
        """Whether this worker holds the task in memory. If so, it is not evicted while the request proceeds."""
        if execution := self._executions.get(task_id):
            execution.used_at = time.monotonic()
            # While it waited for a message, another worker may have accepted one.
            if not execution.executor_task and self.registry and not await self.registry.is_assigned_here(task_id):
                self.abandon_execution(execution)
        if release := self._releases.get(task_id):
            await asyncio.wait([release])
        return task_id in self._executions

    async def has_live_queue(self, task_id: str) -> bool:
        """Whether the task is running here under a2a-sdk, which knows nothing of a resumed execution."""
        return await self.is_running_here(task_id) and not self._executions[task_id].scope.operation_log.is_resumed

    def accepts_message(self, task: Task, context: ServerCallContext) -> bool:
        """Whether a message may run the executor again: only once its last execution expects one."""
        execution = self._executions.get(task.id)
        if task.status.state in TERMINAL_TASK_STATES or (execution and execution.finalization):
            return False
        if execution is None:
            is_left_open = get_request_state(context).is_task_left_open
        else:
            is_left_open = (
                execution.executor_task is None and execution.scope.chain_id == get_token_source(context).chain_id
            )
        return consent_extension.needs_input(task.status) or is_left_open

    def list_registered_executions(self) -> list[Execution]:
        return [execution for execution in self._executions.values() if execution.checkpoint_store]

    async def release_task(self, task_id: str) -> None:
        """The task has ended in the store. Stop its execution, unless that is what ended it."""
        execution = self._executions.get(task_id)
        if execution:
            self._remove_execution(execution)
            if execution.is_suspended():  # It has revoked nothing, so the reaper needs its entry.
                return
            execution.abandon()
        if self.registry:
            await self.registry.delete_entry(task_id)
        if execution and execution.finalization:
            self._release_resume_state(execution)

    def abandon_execution(self, execution: Execution, *, is_reassigned: bool = False) -> None:
        """Another worker has ended the task or, if `is_reassigned`, continued it."""
        if self._is_current(execution):
            self._remove_execution(execution)
            execution.abandon(is_reassigned=is_reassigned)
            if not execution.executor_task and not execution.finalization:
                self._release_queue(execution)

    def cancel_executions(self, task_ids: Iterable[str]) -> None:
        for task_id in task_ids:
            if execution := self._executions.get(task_id):
                self._schedule_finalization(execution, terminal_statuses.build_cancelled_status())

    def expire_executions(self) -> None:
        now = time.time()
        for execution in list(self._executions.values()):
            idle_seconds = time.monotonic() - execution.used_at
            if execution.finalization and execution.finalization.done() and idle_seconds > STORE_TIMEOUT_SECONDS:
                self._remove_execution(execution)  # Its terminal status was never stored, so the reaper must act.
            elif execution.is_suspended() and idle_seconds > STORE_TIMEOUT_SECONDS:
                self._remove_execution(execution)  # No shutdown followed, so the reaper must resume the task.
            elif execution.deadline and now >= execution.deadline:
                self._schedule_finalization(execution, terminal_statuses.build_timeout_status())

    def evict_idle_executions(self) -> list[Execution]:
        """Free the memory of tasks that wait for input. The registry has all that is needed to continue or end them."""
        idle_before = time.monotonic() - EVICT_AFTER_IDLE_SECONDS
        evicted = [
            execution
            for execution in self._executions.values()
            if execution.used_at < idle_before and execution.is_evictable
        ]
        for execution in evicted:
            self._remove_execution(execution)
            self._release_queue(execution)
        return evicted

    async def call_cancel_hook(self, context: RequestContext) -> None:
        """Call the author's `cancel`, for clean-up only."""
        try:
            with contextlib.suppress(UnsupportedOperationError, NotImplementedError):
                await asyncio.wait_for(self._executor.cancel(context, _DiscardingQueue()), STOP_TIMEOUT_SECONDS)
        except Exception:
            log.exception("The executor's cancel failed for task %s", context.task_id)

    def _start_executor(self, execution: Execution, preparation: Coroutine[Any, Any, object]) -> None:
        async def run_executor() -> None:
            await preparation
            if execution.context.current_task:  # Other workers must see that it no longer waits for input.
                await execution.update(TaskStatus(state=TaskState.TASK_STATE_WORKING))
            await self._executor.execute(execution.context, execution)

        with use_call_scope(execution.scope), track_inbound_messages(execution.context):
            execution.executor_task = asyncio.create_task(run_executor())
        execution.executor_task.add_done_callback(lambda _: preparation.close())  # It may never have started.

    async def _begin_execution(self, execution: Execution, *, restore_state: bool) -> None:
        if not self.registry:
            return
        request_state = get_request_state(execution.context.call_context)
        if self.is_resumable:  # The hop would expire before a slow restart.
            await execution.scope.token_source.ensure_lease()
        await self.registry.acquire_task(execution, restore_state=restore_state)
        if request_state.reservation:
            request_state.reservation.release_tasks()
        # Only now, so that a repeated message finds either a claim that it can take over or a task that can resume.
        if self.is_resumable and request_state.deduplicator:
            await request_state.deduplicator.record_outcome(execution.state.task_id)

    async def _supervise_execution(self, execution: Execution) -> None:
        supervisor = execution.supervisor_task = asyncio.current_task()
        try:
            if execution.executor_task:
                await execution.executor_task
        except asyncio.CancelledError:
            await execution.end(terminal_statuses.build_interrupted_status())
            if supervisor and supervisor.cancelling():
                raise
        except Exception as error:
            if not execution.is_suspended():
                await execution.end(terminal_statuses.build_error_status(error, execution.scope.chain_id))
        finally:
            if execution.is_suspended():
                await self._suspend_execution(execution)
            else:
                execution.supervisor_task = None
                await self._finish_execution(execution)

    async def _suspend_execution(self, execution: Execution) -> None:
        """Leave the task's approvals, callees and registry entry as they are, for the worker that resumes it."""
        execution.scope.stop()
        execution.used_at = time.monotonic()
        operation_log = execution.scope.operation_log
        if execution.is_reassigned:  # Its subscribers then follow the task through the store.
            self._remove_execution(execution)
            self._release_queue(execution)
        elif operation_log.resume_count:  # A hand-over is not a crash.
            operation_log.resume_count = 0
            with contextlib.suppress(StateUnavailable):
                await execution.save_checkpoint()

    async def _finish_execution(self, execution: Execution) -> None:
        await execution.finish()
        execution.executor_task, execution.used_at = None, time.monotonic()
        try:
            if self.registry and not execution.has_task:
                await self.registry.delete_entry(execution.state.task_id)
            elif self.registry and not execution.finalization:
                await self.registry.save_execution(execution)
            if not (execution.has_task and execution.finalization):  # Otherwise `release_task` does.
                self._release_resume_state(execution)
        except StateUnavailable as error:  # The task's result stands, and the reaper ends it if it is still open.
            log.warning("Could not update the registry entry of task %s: %s", execution.state.task_id, error)
        # An execution that has ended its task stays until the status is stored, or the reaper would end the task.
        if not execution.has_task or (execution.finalization and not self.registry):
            self._remove_execution(execution)

    def _schedule_finalization(self, execution: Execution, status: TaskStatus) -> None:
        async def end_if_current() -> None:
            if await self.is_running_here(execution.state.task_id) and self._is_current(execution):
                await self._end_execution(execution, execution.context, status)

        if not execution.finalization:
            execution.used_at = time.monotonic()
            self._start_background_task(end_if_current())

    async def _end_execution(self, execution: Execution, context: RequestContext, status: TaskStatus) -> None:
        async def stop_executor() -> None:
            if execution.is_resumable:  # If this worker dies now, the task must not run again.
                execution.is_cancelled = True
                with contextlib.suppress(StateUnavailable):
                    await execution.save_checkpoint()
            if execution.executor_task:
                execution.executor_task.cancel()
                await asyncio.wait([execution.executor_task], timeout=STOP_TIMEOUT_SECONDS)
            await self.call_cancel_hook(context)

        await execution.end(status, before_revocation=stop_executor)
        if not self.registry:
            self._remove_execution(execution)

    def _create_execution(self, context: RequestContext, queue: EventQueue, operation_log: OperationLog) -> Execution:
        task_id = context.task_id or ""
        token_source = get_token_source(context.call_context).fork()
        if earlier := self._executions.get(task_id):
            self._remove_execution(earlier)
        state = earlier.state if earlier else TaskAuthorizationState(task_id)
        return self._register_execution(context, queue, token_source, state, operation_log)

    def _register_execution(
        self,
        context: RequestContext,
        queue: EventQueue,
        token_source: TokenSource,
        state: TaskAuthorizationState,
        operation_log: OperationLog,
    ) -> Execution:
        task_id = state.task_id
        execution = Execution(context, queue, token_source, state, operation_log, self._pause_seconds)
        self._executions[task_id] = execution
        self._unwatch[task_id] = token_source.watch(
            lambda: self._schedule_finalization(execution, terminal_statuses.build_revoked_status())
        )
        return execution

    def _is_current(self, execution: Execution) -> bool:
        return self._executions.get(execution.state.task_id) is execution

    def _remove_execution(self, execution: Execution) -> None:
        if self._is_current(execution):
            del self._executions[execution.state.task_id]
            self._unwatch.pop(execution.state.task_id)()
            execution.checkpoint_store = None

    def _release_resume_state(self, execution: Execution) -> None:
        """Call this once the execution's outcome is stored, so that it cannot be resumed."""

        async def release() -> None:
            await execution.scope.release_leases()
            with contextlib.suppress(StateUnavailable):  # The entries expire with the chain.
                if self.registry:
                    await self.registry.resume_store.delete_execution(execution.scope.operation_log)

        if execution.scope.operation_log.is_durable:
            self._start_background_task(release())

    def _release_queue(self, execution: Execution) -> None:
        task_id = execution.state.task_id
        self._releases[task_id] = self._start_background_task(execution.release_queue())
        self._releases[task_id].add_done_callback(lambda _: self._releases.pop(task_id, None))

    def _start_background_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task
