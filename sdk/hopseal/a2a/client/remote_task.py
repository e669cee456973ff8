"""The caller's verified copy of a callee's task."""

import contextlib
import logging

from a2a.types import Message, StreamResponse, Task, TaskState, TaskStatus
from a2a.utils.constants import TERMINAL_TASK_STATES

from hopseal.a2a.client.connection import CalleeConnection, CalleeUnreachable
from hopseal.a2a.client.follow_up import AnsweredQuestion
from hopseal.a2a.client.task_verification import verify_completed_task
from hopseal.a2a.protocol import consent_extension
from hopseal.errors import DelegationFailed
from hopseal.wire.jose import InvalidToken
from hopseal.wire.tokens import Notice, Receipt

log = logging.getLogger(__name__)


class RemoteTask:
    """Applies the callee's snapshots and stream events, after verifying their notices, receipts and artifacts."""

    def __init__(self, connection: CalleeConnection, chain_id: str, task_id: str) -> None:
        self.id = task_id
        self.snapshot: Task | None = None
        self.reply: Message | None = None
        self.notices: tuple[Notice, ...] = ()
        self.claimed_receipts: dict[str, Receipt] = {}
        self.has_receipt_of_other_chain = False
        # False if another Delegation may have sent a message to this task, with its own hops.
        self.are_all_hops_known = not task_id
        self.signature_error: DelegationFailed | None = None
        self.answered_question: AnsweredQuestion | None = None  # Set until the callee has replaced that status.
        self._connection = connection
        self._auth = connection.auth
        self._chain_id = chain_id

    @property
    def needs_input(self) -> bool:
        if self.snapshot is None or self.answered_question:
            return False
        return consent_extension.needs_input(self.snapshot.status)

    @property
    def has_ended(self) -> bool:
        if self.reply is not None:
            return True
        return self.snapshot is not None and self.snapshot.status.state in TERMINAL_TASK_STATES

    @property
    def is_completed(self) -> bool:
        return self.snapshot is not None and self.snapshot.status.state == TaskState.TASK_STATE_COMPLETED

    async def apply_snapshot(self, task: Task) -> None:
        if not task.id or self.id not in ("", task.id):
            raise DelegationFailed(f"The response from {self._auth.url} holds another task than the requested one.")
        self.id = task.id
        await self._apply_status_tokens(task.status)
        if task.status.state == TaskState.TASK_STATE_COMPLETED:
            await self._verify_artifacts(task)
        if self.answered_question and not self.answered_question.is_stale(task.status):
            self.answered_question = None
        self.snapshot = task

    async def apply_event(self, event: StreamResponse) -> bool:
        """Return True if the stream should be closed and the stored task fetched."""
        if event.HasField("task"):
            status = event.task.status
        elif event.HasField("status_update"):
            status = event.status_update.status
        else:
            return False
        if self.answered_question:
            if not self.answered_question.is_stale(status):
                return True
            if event.HasField("task"):
                return False
            self.answered_question = None  # An update, unlike a snapshot, repeats the question intentionally.
        await self._apply_status_tokens(status)
        return status.state in TERMINAL_TASK_STATES or consent_extension.needs_input(status)

    async def _verify_artifacts(self, task: Task) -> None:
        try:
            await verify_completed_task(self._connection, task, self._chain_id)
        except CalleeUnreachable:
            raise
        except DelegationFailed as error:
            # `Delegation.follow` raises it. If `send` did, its caller would get no Delegation to read receipts from.
            self.signature_error = error
            task.ClearField("artifacts")

    async def _apply_status_tokens(self, status: TaskStatus) -> None:
        if consent_extension.needs_input(status):
            self.are_all_hops_known = False
        notices = await self._verify_notices(status)
        await self._record_receipts(status)
        self.notices = notices

    async def _verify_notices(self, status: TaskStatus) -> tuple[Notice, ...]:
        if status.state != TaskState.TASK_STATE_AUTH_REQUIRED:
            return ()
        notices = {}
        for jwt in consent_extension.list_unverified_tokens(status, "notices"):
            try:
                notice = await self._auth.agent._broker.read_notice(jwt, self._chain_id)
                notices[notice.approval_id] = notice
            except InvalidToken as error:
                log.warning("Dropped a notice from %s in chain %s. %s", self._auth.url, self._chain_id, error)
        return tuple(notices.values())

    async def _record_receipts(self, status: TaskStatus) -> None:
        for jwt in consent_extension.list_unverified_tokens(status, "receipts"):
            with contextlib.suppress(InvalidToken):
                receipt = await self._auth.agent._broker.read_receipt(jwt)
                if receipt.chain_id == self._chain_id:
                    self.claimed_receipts[receipt.id] = receipt
                else:
                    self.has_receipt_of_other_chain = True
