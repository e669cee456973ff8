"""The record of one execution's approvals and delegations, from which a resumed execution continues."""

import asyncio
import inspect
import secrets
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn, Self

from hopseal.client.approval_request import ApprovalProgress

WITHDRAWAL_REPLAY_SECONDS = 1


@dataclass(slots=True, eq=False)
class ApprovalRecord:
    """Stored as JSON under these member names, as is DelegationRecord. It holds no secret that the user released."""

    call_digest: str
    progress: ApprovalProgress
    receipt_id: str = ""
    failure_reason: str = ""  # Of NotApproved.
    is_withdrawn: bool = False  # The executor cancelled the call, as `asyncio.timeout` does.

    @property
    def is_finished(self) -> bool:
        return bool(self.receipt_id or self.failure_reason or self.is_withdrawn)


@dataclass(slots=True, eq=False)
class DelegationRecord:
    call_digest: str
    url: str
    task_id: str
    message_id: str
    id: str = field(default_factory=lambda: secrets.token_urlsafe(8))
    hops: list[str] = field(default_factory=list)
    is_delivered: bool = False
    is_finished: bool = False
    # The rest is set when it finishes. Without a failure, the callee's task or reply is stored under `id`.
    failure_reason: str = ""  # Of NotApproved.
    is_withdrawn: bool = False
    failure_message: str = ""  # Of DelegationFailed.
    receipt_ids: list[str] = field(default_factory=list)
    is_outcome_known: bool = False


type Record = ApprovalRecord | DelegationRecord


class OperationLog:
    """Each record of an interrupted execution is claimed at most once, by the first call with its `call_digest`."""

    def __init__(self, *, is_durable: bool) -> None:
        self.is_durable = is_durable  # If false, nothing is recorded.
        self.id = secrets.token_urlsafe(12) if is_durable else ""
        self.is_resumed = False
        self.resume_count = 0  # Since the execution last waited for a callee or a user, or was handed over.
        self._records: list[Record] = []
        self._unclaimed: list[Record] = []

    @classmethod
    def from_json(cls, members: dict[str, Any]) -> Self:
        log = cls(is_durable=True)
        log.id = members["id"]
        log.is_resumed = True
        log.resume_count = members["resume_count"]
        for record in members["approvals"]:
            progress = build_from_members(ApprovalProgress, record["progress"])
            log._records.append(build_from_members(ApprovalRecord, {**record, "progress": progress}))
        log._records += [build_from_members(DelegationRecord, record) for record in members["delegations"]]
        log._unclaimed = list(log._records)
        return log

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "resume_count": self.resume_count,
            "approvals": [asdict(record) for record in self.list_records(ApprovalRecord)],
            "delegations": [asdict(record) for record in self.list_records(DelegationRecord)],
        }

    def list_records[R: Record](self, record_class: type[R]) -> list[R]:
        return [record for record in self._records if isinstance(record, record_class)]

    def add_record(self, record: Record) -> None:
        if self.is_durable:
            self._records.append(record)

    def remove_record(self, record: Record) -> None:
        """Make a resumed execution perform the call again."""
        if self.is_durable:
            self._records.remove(record)

    def claim_record[R: Record](self, record_class: type[R], call_digest: str) -> R | None:
        for record in self._unclaimed:
            if isinstance(record, record_class) and record.call_digest == call_digest:
                self._unclaimed.remove(record)
                return record
        return None

    def claim_open_approval(self, request_key: str) -> ApprovalRecord | None:
        """Claim an unfinished approval by its key alone, whatever its details."""
        for record in self.list_records(ApprovalRecord):
            is_open = record.progress.request_id and not record.is_finished
            if is_open and record.progress.request_key == request_key and record in self._unclaimed:
                self._unclaimed.remove(record)
                return record
        return None

    def claim_unfinished_records(self) -> list[Record]:
        """Return what the interrupted execution left in flight and this one has not continued."""
        records = [record for record in self._unclaimed if not record.is_finished]
        self._unclaimed = []
        return records

    def list_tokens_in_flight(self) -> list[str]:
        tokens = []
        for record in self._records:
            if not record.is_finished:
                tokens += record.hops if isinstance(record, DelegationRecord) else [record.progress.request_id]
        return [token for token in tokens if token]


def build_from_members[T](data_class: type[T], members: dict[str, Any]) -> T:
    """Ignore unknown members, which a later release may have written before a rollback or during a deploy."""
    field_names = inspect.get_annotations(data_class)
    return data_class(**{name: value for name, value in members.items() if name in field_names})


async def replay_withdrawal() -> NoReturn:
    """Make a resumed execution take the branch that it took after it cancelled this call.

    If another call's outcome caused the cancellation, that is replayed at once and causes it again. Otherwise the
    cause was a timeout, which is not worth waiting for a second time.
    """
    await asyncio.sleep(WITHDRAWAL_REPLAY_SECONDS)
    raise TimeoutError("The executor cancelled this call before its task was resumed.")
