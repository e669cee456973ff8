"""Records the worker and the outstanding tokens of each open task, so that another can continue or end it."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Self

from a2a.types import Task

from hopseal.a2a.server.cluster.resume_state import Checkpoint, ResumeStore
from hopseal.a2a.server.execution import Execution
from hopseal.server.operation_log import build_from_members
from hopseal.server.state_store import NEVER_EXPIRES, OPEN_TASK_KIND, Owner, StateStore
from hopseal.server.task_state import TaskAuthorizationState
from hopseal.wire.jose import compute_digest, parse_unverified_claims
from hopseal.wire.tokens import Receipt

log = logging.getLogger(__name__)

CLAIM_SECONDS = 60
LOCK_KIND = "turn"  # Stored in the guard table, as is the next.
CANCELLATION_KIND = "cancel"
HANDOVER_TIMEOUT_SECONDS = 5
HANDOVER_POLL_SECONDS = 0.1


@dataclass(slots=True)
class RegistryEntry:
    """Stored as JSON under these member names. A member that format 1 lacks needs a default."""

    worker: str
    owner: str
    hop: str
    deadline: float | None  # None while `execute` is running.
    revocable: list[str]  # Tokens and auth_req_ids, all useless without the agent's key.
    receipts: list[str]
    redeemed: dict[str, str]
    calling_agent: str = ""
    chain_id: str = ""
    awaiting_input: list[tuple[str, str, list[str]]] = field(default_factory=list)  # Callee's URL, task ID, hops.
    checkpoint: str = ""  # A Checkpoint as JSON, while a resumable `execute` is running.
    is_cancelled: bool = False  # A resumable execution was being cancelled.

    @classmethod
    def from_json(cls, text: str) -> Self:
        return build_from_members(cls, json.loads(text))

    def read_checkpoint(self) -> Checkpoint | None:
        """None if there is none, or if it is unreadable. The task then ends with its receipts."""
        try:
            return Checkpoint.from_json(self.checkpoint) if self.checkpoint else None
        except (ValueError, LookupError, TypeError) as error:
            log.error("A task in chain %s has an unreadable checkpoint: %s", self.chain_id, type(error).__name__)
            return None

    def get_owner(self) -> Owner:
        return Owner(self.owner, self.calling_agent)

    def get_receipts(self) -> dict[str, Receipt]:
        # Each was verified before it was stored.
        receipts = [Receipt.from_claims(parse_unverified_claims(jwt), jwt=jwt) for jwt in self.receipts]
        return {receipt.id: receipt for receipt in receipts}

    def restore_state(self, state: TaskAuthorizationState, *, claimed_tokens: Iterable[str] = ()) -> None:
        """Every revocable token is inherited, except those of waiting callees and `claimed_tokens`."""
        state.receipts |= self.get_receipts()
        state.redeemed |= {key: state.receipts[receipt_id] for key, receipt_id in self.redeemed.items()}
        state.awaiting_input |= {(url, task_id): hops for url, task_id, hops in self.awaiting_input}
        tokens_in_use = {hop for hops in state.awaiting_input.values() for hop in hops} | set(claimed_tokens)
        state.inherited_tokens += [token for token in self.revocable if token not in tokens_in_use]


class TaskRegistry:
    def __init__(self, state_store: StateStore) -> None:
        self.worker_id = ""
        self.resume_store = ResumeStore(state_store)
        self._state_store = state_store
        self._held_lock_keys: dict[str, str] = {}

    def assign_worker_id(self) -> None:
        """Call this in the worker's own process: workers that were forked from one app must not share an ID."""
        self.worker_id = self.worker_id or secrets.token_hex(8)

    async def register_worker(self) -> None:
        await self._state_store.register_worker(self.worker_id)

    async def unregister_worker(self) -> None:
        if self.worker_id:
            await self._state_store.unregister_worker(self.worker_id)

    async def list_workers(self) -> set[str]:
        return await self._state_store.list_workers() | {self.worker_id}

    async def acquire_task(self, execution: Execution, *, restore_state: bool) -> None:
        """Assign the task to this worker. With `restore_state`, load the entry of its earlier executions."""
        if restore_state and (entry := await self.get_entry(execution.state.task_id)):
            entry.restore_state(execution.state)
        await self.register_worker()
        operation_log = execution.scope.operation_log
        if operation_log.is_durable and not operation_log.is_resumed:
            await self.resume_store.save_request(
                operation_log, execution.context, execution.owner, _get_expiry(execution)
            )
        await self._write_entry(execution)
        execution.checkpoint_store = self

    async def save_execution(self, execution: Execution) -> None:
        """Every approval request and hop passes here before it is used, so a worker that lost the task stops."""
        async with execution.save_lock:  # An older entry must never replace a newer one.
            entry = await self.get_entry(execution.state.task_id)
            if entry and entry.worker == self.worker_id:
                await self._write_entry(execution)
            else:
                execution.abandon(is_reassigned=entry is not None)

    async def save_result(self, execution: Execution, record_id: str, result: str) -> None:
        await self.resume_store.save_result(record_id, result, execution.owner, _get_expiry(execution))

    async def load_result(self, record_id: str) -> str | None:
        return await self.resume_store.load_result(record_id)

    async def wait_for_previous_execution(self, task_id: str) -> bool:
        """Return True once the task's last `execute` has returned. INPUT_REQUIRED may be stored before that."""
        for _ in range(int(HANDOVER_TIMEOUT_SECONDS / HANDOVER_POLL_SECONDS)):
            entry = await self.get_entry(task_id)
            if entry is None or entry.deadline is not None:
                return True
            await asyncio.sleep(HANDOVER_POLL_SECONDS)
        return False

    async def acquire_task_lock(self, task_id: str, task: Task | None) -> bool:
        """Of the follow-ups to one status, and the workers that would end or resume the task in it, one wins."""
        return await self.acquire_lock(_build_lock_key(task_id, task))

    async def release_task_lock(self, task_id: str, task: Task | None) -> None:
        await self.release_lock(_build_lock_key(task_id, task))

    async def acquire_lock(self, name: str) -> bool:
        """Acquire a lock that expires after CLAIM_SECONDS, or when its holder dies."""
        key = name
        while not await self._state_store.claim(LOCK_KIND, key, self.worker_id, time.time() + CLAIM_SECONDS):
            holder = await self._state_store.get(LOCK_KIND, key)
            if not holder or holder in await self.list_workers():
                return False
            # Deleting a dead worker's lock could delete its successor's, so the successors compete for a derived key.
            key = compute_digest(f"{key} {holder}")
        if key != name:
            self._held_lock_keys[name] = key
        return True

    async def release_lock(self, name: str) -> None:
        await self._state_store.delete(LOCK_KIND, self._held_lock_keys.pop(name, name))

    async def get_entry(self, task_id: str) -> RegistryEntry | None:
        text = await self._state_store.get(OPEN_TASK_KIND, task_id)
        return None if text is None else RegistryEntry.from_json(text)

    async def list_entries(self) -> dict[str, RegistryEntry]:
        entries = await self._state_store.list_entries(OPEN_TASK_KIND)
        return {task_id: RegistryEntry.from_json(text) for task_id, text in entries.items()}

    async def delete_entry(self, task_id: str) -> None:
        await self._state_store.delete(OPEN_TASK_KIND, task_id)

    async def is_assigned_here(self, task_id: str) -> bool:
        entry = await self.get_entry(task_id)
        return entry is not None and entry.worker == self.worker_id

    async def request_cancellation(self, task_id: str) -> None:
        await self._state_store.put(CANCELLATION_KIND, task_id, "", time.time() + CLAIM_SECONDS)

    async def list_cancellation_requests(self) -> set[str]:
        return set(await self._state_store.list_entries(CANCELLATION_KIND))

    async def _write_entry(self, execution: Execution) -> None:
        state = execution.state
        entry = RegistryEntry(
            worker=self.worker_id,
            owner=execution.owner.display_name,
            hop=execution.hop_id,
            deadline=None if execution.executor_task else execution.deadline,
            revocable=execution.scope.list_revocable_tokens(),
            receipts=[receipt.jwt for receipt in state.receipts.values()],
            redeemed={key: receipt.id for key, receipt in state.redeemed.items()},
            calling_agent=execution.owner.calling_agent,
            chain_id=execution.scope.chain_id,
            is_cancelled=execution.is_cancelled,
            awaiting_input=[(url, task_id, hops) for (url, task_id), hops in state.awaiting_input.items()],
        )
        if execution.is_resumable:
            source = execution.scope.token_source
            entry.checkpoint = Checkpoint(source.token, source.lease, execution.scope.operation_log).to_json()
        await self._state_store.put(
            OPEN_TASK_KIND, state.task_id, json.dumps(asdict(entry)), NEVER_EXPIRES, execution.owner
        )


def _build_lock_key(task_id: str, task: Task | None) -> str:
    return f"{task_id} {task.status.timestamp.ToNanoseconds() if task else 0}"


def _get_expiry(execution: Execution) -> int:
    return execution.scope.token_source.hop.chain_expires_at
