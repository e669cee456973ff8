"""Runs each message once. A repeated `messageId` gets the original result."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from typing import Protocol

from a2a.server.cluster.task_store import VersionedTaskStore
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.types import Message, SendMessageRequest
from a2a.utils.constants import INTERRUPTED_TASK_STATES, TERMINAL_TASK_STATES
from a2a.utils.errors import UnsupportedOperationError
from a2a.utils.task import apply_history_length
from google.protobuf.json_format import MessageToJson, Parse

from hopseal.a2a.server import task_polling
from hopseal.server.state_store import OPEN_TASK_KIND, Owner, StateStore
from hopseal.wire.jose import compute_digest
from hopseal.wire.tokens import Hop

RETENTION_SECONDS = 24 * 3600
RESULT_TIMEOUT_SECONDS = 60
CLAIM_SECONDS = 300
MAX_MISSING_POLLS = 5  # A message's entry is written shortly before its task's.

_CLAIM_PREFIX = "worker "  # Persisted. Format 1 stores an empty claim, which names no worker.
_NO_RESULT_MESSAGE = "This messageId was sent before, and has no result yet. Nothing was run again."


class WorkerRegistry(Protocol):
    worker_id: str

    async def list_workers(self) -> set[str]: ...

    async def acquire_lock(self, name: str) -> bool: ...


class MessageDeduplicator:
    """One message's entry in the state store: its worker while claimed, then its task's ID or its reply as JSON."""

    def __init__(
        self, message: Message, owner: Owner, state_store: StateStore, workers: WorkerRegistry, hop: Hop
    ) -> None:
        self.has_run = False
        self._key = compute_digest(f"{owner.display_name} {message.message_id}")
        self._owner = owner
        self._state_store = state_store
        self._workers = workers
        self._chain_expires_at = hop.chain_expires_at

    async def claim(self) -> bool:
        claim = _CLAIM_PREFIX + self._workers.worker_id
        return await self._state_store.claim("message", self._key, claim, time.time() + CLAIM_SECONDS)

    async def claim_if_abandoned(self) -> bool:
        """Wait while another request holds the claim. Take it over if its worker died, as the message has not run."""
        deadline = time.monotonic() + RESULT_TIMEOUT_SECONDS
        while True:
            text = await self._state_store.get("message", self._key)
            if text is None or not text.startswith(_CLAIM_PREFIX):
                return False
            if await self._take_over_claim(text):
                return True
            if time.monotonic() >= deadline:
                raise UnsupportedOperationError(_NO_RESULT_MESSAGE)
            await asyncio.sleep(task_polling.POLL_INTERVAL_SECONDS)

    async def bind_to_task(self, task_id: str) -> bool:
        """Before a task is resumed. False if its message has a reply, or has since been run as another task."""
        text = await self._state_store.get("message", self._key)
        if text is not None and not text.startswith(_CLAIM_PREFIX):
            return text == task_id
        is_claimed = await (self.claim() if text is None else self._take_over_claim(text))
        if is_claimed:
            await self.record_outcome(task_id)
        return is_claimed

    async def _take_over_claim(self, claim: str) -> bool:
        if claim.removeprefix(_CLAIM_PREFIX) in await self._workers.list_workers():
            return False
        if not await self._workers.acquire_lock(compute_digest(f"{self._key} {claim}")):
            return False
        if await self._state_store.get("message", self._key) != claim:  # The lock's last holder had taken it over.
            return False
        own_claim = _CLAIM_PREFIX + self._workers.worker_id
        await self._state_store.put("message", self._key, own_claim, time.time() + CLAIM_SECONDS)
        return True

    async def release(self) -> None:
        """Allow a message that was rejected before it ran to be sent again."""
        if not self.has_run:
            await self._state_store.delete("message", self._key)

    async def record_outcome(self, outcome: str | Message) -> None:
        text = MessageToJson(outcome) if isinstance(outcome, Message) else outcome
        expires_at = max(time.time() + RETENTION_SECONDS, self._chain_expires_at)
        await self._state_store.put("message", self._key, text, expires_at, self._owner)
        self.has_run = True

    async def replay_events(self, store: VersionedTaskStore, context: ServerCallContext) -> AsyncGenerator[Event]:
        """Yield the original message's events, for a repeated streaming request."""
        if isinstance(outcome := await self._wait_for_outcome(store, context), Message):
            yield outcome
        else:
            async for event in task_polling.poll_task_events(
                store, outcome, context, until=TERMINAL_TASK_STATES | INTERRUPTED_TASK_STATES
            ):
                yield event

    async def get_original_result(
        self, store: VersionedTaskStore, context: ServerCallContext, request: SendMessageRequest
    ) -> object:
        """Wait up to RESULT_TIMEOUT_SECONDS for the original result; client disconnects are not detectable here."""
        if isinstance(outcome := await self._wait_for_outcome(store, context), Message):
            return outcome
        versions = task_polling.poll_task_versions(store, outcome, context)
        task = await anext(versions)
        with contextlib.suppress(TimeoutError, StopAsyncIteration):
            async with asyncio.timeout(RESULT_TIMEOUT_SECONDS):
                while not (request.configuration.return_immediately or task.status.state in INTERRUPTED_TASK_STATES):
                    task = await anext(versions)
        return apply_history_length(task, request.configuration)

    async def _wait_for_outcome(self, store: VersionedTaskStore, context: ServerCallContext) -> str | Message:
        deadline, missing_count = time.monotonic() + RESULT_TIMEOUT_SECONDS, 0
        while (text := await self._state_store.get("message", self._key)) is not None and time.monotonic() < deadline:
            if text.startswith("{"):
                return Parse(text, Message())
            if text and await store.get(text, context):
                return text
            is_missing = text and await self._state_store.get(OPEN_TASK_KIND, text) is None
            missing_count = missing_count + 1 if is_missing else 0
            if text and not is_missing:  # It is running, perhaps after a resume, and has not yet created its task.
                deadline = time.monotonic() + RESULT_TIMEOUT_SECONDS
            if missing_count > MAX_MISSING_POLLS:
                raise UnsupportedOperationError(
                    "This messageId has run before, but its result is not stored. Nothing was run again."
                )
            await asyncio.sleep(task_polling.POLL_INTERVAL_SECONDS)
        raise UnsupportedOperationError(_NO_RESULT_MESSAGE)
