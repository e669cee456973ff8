"""Resumes or ends the open tasks that no worker holds in memory: a dead worker's, and those evicted while idle."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from a2a.server.agent_execution import RequestContext
from a2a.server.cluster import VersionedTaskStore
from a2a.server.context import ServerCallContext
from a2a.server.events import EventQueue
from a2a.types import Task, TaskStatus
from a2a.utils.constants import TERMINAL_TASK_STATES

from hopseal.a2a.protocol.consent_extension import attach_receipts
from hopseal.a2a.server import terminal_statuses
from hopseal.a2a.server.cluster.task_registry import RegistryEntry, TaskRegistry
from hopseal.a2a.server.cluster.task_resumer import ISOLATION_RESUME_COUNT, TaskResumer
from hopseal.a2a.server.cluster.task_writer import build_call_context
from hopseal.a2a.server.execution import build_status_event
from hopseal.a2a.server.executor import Executor
from hopseal.cancellation import preserve_cancellation
from hopseal.client.agent import Agent
from hopseal.errors import BrokerError, HopsealError

log = logging.getLogger(__name__)

FULL_SCAN_SECONDS = 30
STALL_SECONDS = 5  # A worker that was stalled this long may have been mistaken for a dead one.
RETRY_SECONDS = 2
MAX_CONCURRENT_FINALIZATIONS = 16


class DetachedTask(NamedTuple):
    hop_id: str
    deadline: float | None  # None if its worker died during `execute`.
    resume_count: int | None = None  # None unless it can be resumed.
    is_cancelled: bool = False


class TaskReaper:
    def __init__(
        self,
        agent: Agent,
        executor: Executor,
        registry: TaskRegistry,
        store: VersionedTaskStore,
        create_writer: Callable[[ServerCallContext], EventQueue],
        resumer: TaskResumer | None,
    ) -> None:
        self._agent = agent
        self._executor = executor
        self._registry = registry
        self._store = store
        self._create_writer = create_writer
        self._resumer = resumer
        self._detached: dict[str, DetachedTask] = {}
        self._recently_detached: dict[str, DetachedTask] = {}
        self._workers: set[str] = set()
        self._cancellations: set[str] = set()
        self._revoked_hop_ids: set[str] = set()  # Retained here, because the feed's cache of them expires.
        self._scanned_at = self._polled_at = 0.0
        self._finalizations: dict[str, asyncio.Task[None]] = {}
        self._finalization_slots = asyncio.Semaphore(MAX_CONCURRENT_FINALIZATIONS)
        self._isolation_slot = asyncio.Semaphore()

    def track_task(self, task_id: str, hop_id: str, deadline: float | None) -> None:
        self._recently_detached[task_id] = DetachedTask(hop_id, deadline)

    async def reap_tasks(self) -> None:
        """Start to recover each task that is due. The registry is read in full only when its workers have changed."""
        workers, now = await self._registry.list_workers(), time.time()
        was_stalled = now - self._polled_at > STALL_SECONDS
        if workers != self._workers or was_stalled or abs(now - self._scanned_at) > FULL_SCAN_SECONDS:
            await self._scan_registry()
        self._polled_at = now
        self._detached |= self._recently_detached
        self._recently_detached = {}
        self._cancellations = await self._registry.list_cancellation_requests()
        self._executor.cancel_executions(self._cancellations)
        self._revoked_hop_ids = {task.hop_id for task in self._detached.values() if self._is_revoked(task.hop_id)}
        for task_id, task in self._detached.items():
            if task_id not in self._finalizations and (task.deadline is None or self._resolve_status(task_id, task)):
                self._finalizations[task_id] = asyncio.create_task(self._run_finalization(task_id, task))

    async def aclose(self) -> None:
        finalizations = list(self._finalizations.values())
        for finalization in finalizations:
            finalization.cancel()
        await asyncio.gather(*finalizations, return_exceptions=True)

    async def _scan_registry(self) -> None:
        registered_executions = self._executor.list_registered_executions()
        # Entries first: a worker registers before it writes one, so it cannot be missing from the later list.
        entries = await self._registry.list_entries()
        workers = await self._registry.list_workers()
        if not self._scanned_at and entries:
            self._agent._broker.feed.restart_from_beginning()
        self._workers, self._scanned_at = workers, time.time()
        self._detached = {
            task_id: self._read_entry(entry)
            for task_id, entry in entries.items()
            if self._is_detached(task_id, entry, workers)
        }
        for execution in registered_executions:
            entry = entries.get(execution.state.task_id)
            if entry is None or entry.worker != self._registry.worker_id:
                self._executor.abandon_execution(execution, is_reassigned=entry is not None)

    def _read_entry(self, entry: RegistryEntry) -> DetachedTask:
        checkpoint = entry.read_checkpoint() if self._resumer else None
        resume_count = checkpoint.operation_log.resume_count if checkpoint else None
        return DetachedTask(entry.hop, entry.deadline, resume_count, entry.is_cancelled)

    def _is_detached(self, task_id: str, entry: RegistryEntry, workers: set[str]) -> bool:
        if entry.worker == self._registry.worker_id:
            return not self._executor.has_execution(task_id)
        return entry.worker not in workers

    def _is_revoked(self, hop_id: str) -> bool:
        return hop_id in self._revoked_hop_ids or self._agent._broker.feed.is_revoked(hop_id)

    def _resolve_status(self, task_id: str, task: DetachedTask) -> TaskStatus | None:
        """Return None for a task that can be resumed, or that waits for a message, which any worker can accept."""
        if task.is_cancelled:
            return terminal_statuses.build_cancelled_status()
        if task.deadline is None and task.resume_count is None:
            return terminal_statuses.build_interrupted_status()
        if task_id in self._cancellations:
            return terminal_statuses.build_cancelled_status()
        if self._is_revoked(task.hop_id):
            return terminal_statuses.build_revoked_status()
        is_overdue = task.deadline is not None and time.time() >= task.deadline
        return terminal_statuses.build_timeout_status() if is_overdue else None

    async def _run_finalization(self, task_id: str, task: DetachedTask) -> None:
        is_isolated = (task.resume_count or 0) >= ISOLATION_RESUME_COUNT
        try:
            async with self._isolation_slot if is_isolated else self._finalization_slots:
                try:
                    with preserve_cancellation():
                        await self._lock_and_recover_task(task_id)
                except Exception as error:  # Another library's message may quote a stored value.
                    description = error if isinstance(error, HopsealError) else type(error).__name__
                    log.warning("Could not resume or end task %s, and will retry: %s", task_id, description)
                    await asyncio.sleep(RETRY_SECONDS)  # With the slot held, so that an outage is not flooded.
        finally:
            del self._finalizations[task_id]

    async def _lock_and_recover_task(self, task_id: str) -> None:
        entry = await self._registry.get_entry(task_id)
        if entry is None:
            self._detached.pop(task_id, None)
            return
        task = await self._get_task(task_id, entry)
        if await self._registry.acquire_task_lock(task_id, task):
            try:
                await self._recover_task_if_due(task_id)
            finally:
                await self._registry.release_task_lock(task_id, task)

    async def _get_task(self, task_id: str, entry: RegistryEntry) -> Task | None:
        stored = await self._store.get(task_id, build_call_context(entry.get_owner()))
        return stored.task if stored else None

    async def _recover_task_if_due(self, task_id: str) -> None:
        # A follow-up or another worker may have moved the task before the lock was acquired.
        entry = await self._registry.get_entry(task_id)
        if entry and self._is_detached(task_id, entry, await self._registry.list_workers()):
            self._detached[task_id] = self._read_entry(entry)
            status = self._resolve_status(task_id, self._detached[task_id])
            open_task = await self._get_task(task_id, entry)
            checkpoint = entry.read_checkpoint()
            if open_task and open_task.status.state in TERMINAL_TASK_STATES:
                status, open_task = open_task.status, None  # Its worker died before it deleted the entry.
            elif status is None and self._resumer and checkpoint:
                status = await self._resumer.resume_task(task_id, entry, checkpoint, open_task)
                if status is None:
                    self._detached.pop(task_id, None)
            if status is None:
                return
            status = await self._revoke_outstanding(entry, status)
            if open_task:
                owner, context_id = entry.get_owner(), open_task.context_id
                await self._executor.call_cancel_hook(
                    RequestContext(build_call_context(owner), task_id=task_id, context_id=context_id, task=open_task)
                )
                await self._create_writer(build_call_context(owner)).enqueue_event(
                    build_status_event(task_id, context_id, status)
                )
            await self._registry.delete_entry(task_id)
            if checkpoint:
                await self._registry.resume_store.delete_execution(checkpoint.operation_log)
        self._detached.pop(task_id, None)

    async def _revoke_outstanding(self, entry: RegistryEntry, status: TaskStatus) -> TaskStatus:
        """Return `status` with the receipts, including any that the broker issued after the entry was written."""
        receipts, is_confirmed = entry.get_receipts(), True
        for token in entry.revocable:
            try:
                receipts |= {
                    receipt.id: receipt for receipt in await self._agent._broker.revoke_and_list_receipts(token)
                }
            except BrokerError as error:  # Unlike an outage, this would be the same at every retry.
                log.warning("Could not revoke a token of an ended task. %s", error)
                is_confirmed = False
        return attach_receipts(
            status if is_confirmed else terminal_statuses.mark_unconfirmed(status), receipts.values()
        )
