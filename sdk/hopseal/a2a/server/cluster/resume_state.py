"""What a resumable execution stores, so that another worker can run it again."""

import base64
import json
from dataclasses import dataclass
from typing import Self

from a2a.server.agent_execution import RequestContext
from a2a.types import SendMessageRequest, Task

from hopseal.server.operation_log import DelegationRecord, OperationLog
from hopseal.server.state_store import Owner, StateStore

# Persisted. Both can be large, so they are written once and not with each checkpoint.
_REQUEST_KIND = "request"
_RESULT_KIND = "result"


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The part of a registry entry that only a resumable execution has. Its tokens need the agent's key."""

    hop_token: str
    lease: str | None
    operation_log: OperationLog

    @classmethod
    def from_json(cls, text: str) -> Self:
        members = json.loads(text)
        return cls(members["hop_token"], members["lease"], OperationLog.from_json(members["operation_log"]))

    def to_json(self) -> str:
        operation_log = self.operation_log.to_json()
        return json.dumps({"hop_token": self.hop_token, "lease": self.lease, "operation_log": operation_log})


@dataclass(frozen=True, slots=True)
class StoredRequest:
    request: SendMessageRequest
    initial_task: Task | None  # `context.current_task` when the execution first began.
    requested_extensions: list[str]


class ResumeStore:
    """Its entries expire with their chain, in case a crash prevents their deletion."""

    def __init__(self, state_store: StateStore) -> None:
        self._state_store = state_store

    async def save_request(self, log: OperationLog, context: RequestContext, owner: Owner, expires_at: int) -> None:
        request = SendMessageRequest(
            tenant=context.tenant,
            message=context.message,
            configuration=context.configuration,
            metadata=context.metadata or None,
        )
        if request.HasField("configuration"):  # Its credentials belong in the push config store only.
            request.configuration.ClearField("task_push_notification_config")
        members = {
            "request": _encode_message(request),
            "initial_task": context.current_task and _encode_message(context.current_task),
            "requested_extensions": sorted(context.requested_extensions),
        }
        await self._state_store.put(_REQUEST_KIND, log.id, json.dumps(members), expires_at, owner)

    async def load_request(self, log: OperationLog) -> StoredRequest | None:
        text = await self._state_store.get(_REQUEST_KIND, log.id)
        if text is None:
            return None
        members = json.loads(text)
        request = SendMessageRequest.FromString(base64.b64decode(members["request"]))
        initial_task = Task.FromString(base64.b64decode(members["initial_task"])) if members["initial_task"] else None
        return StoredRequest(request, initial_task, members["requested_extensions"])

    async def save_result(self, record_id: str, result: str, owner: Owner, expires_at: int) -> None:
        await self._state_store.put(_RESULT_KIND, record_id, result, expires_at, owner)

    async def load_result(self, record_id: str) -> str | None:
        return await self._state_store.get(_RESULT_KIND, record_id)

    async def delete_execution(self, log: OperationLog) -> None:
        await self._state_store.delete(_REQUEST_KIND, log.id)
        for record in log.list_records(DelegationRecord):
            await self._state_store.delete(_RESULT_KIND, record.id)


def _encode_message(message: SendMessageRequest | Task) -> str:
    return base64.b64encode(message.SerializeToString()).decode()
