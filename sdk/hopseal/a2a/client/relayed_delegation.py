"""A delegation that an agent makes for its own caller, with what a resumed execution needs to continue it."""

import base64
from collections.abc import Callable, Iterable

from a2a.types import GetTaskRequest, Message, SendMessageResponse

from hopseal.a2a.client.delegation import Delegation, attach_outcome_to_errors
from hopseal.a2a.client.hop_revocation import revoke_hops, start_revocation_retries
from hopseal.client.dpop_auth import HopAuth, HopsByMessage
from hopseal.errors import DelegationFailed
from hopseal.wire.tokens import Receipt


class RelayedDelegation(Delegation):
    """Only the members of `Delegation` are public API."""

    def __init__(
        self,
        auth: HopAuth,
        chain_id: str,
        task_id: str,
        *,
        hops_by_message: HopsByMessage,
        reconnect_timeout: float,
        is_resumable: bool,
        is_suspended: Callable[[], bool],
    ) -> None:
        super().__init__(auth, chain_id, task_id, hops_by_message=hops_by_message, reconnect_timeout=reconnect_timeout)
        self._connection.is_caller_resumable = is_resumable
        self._is_suspended = is_suspended
        self._is_restored_outcome_known = True

    @property
    def is_outcome_known(self) -> bool:
        """See `Delegation.is_outcome_known`."""
        return self._is_restored_outcome_known and super().is_outcome_known

    def link_earlier_attempts(self, message_id: str) -> None:
        self._link_earlier_attempts(message_id)

    async def deliver(self, message: Message, *, is_repeat: bool) -> None:
        with attach_outcome_to_errors(self):
            await self._send_message(message, is_repeat=is_repeat)

    async def prepare_resend(self) -> bool:
        """Return whether a message that may have been delivered can be sent again with the same ID.

        A callee that does not resume might run it twice, so the first attempt is revoked. If that had redeemed
        anything, DelegationFailed is raised. Whether a follow-up arrived is visible in its task's history.
        """

        async def fetch_card() -> None:
            async with self._connection.open_http_client():
                pass

        await self._connection.retry_during_outage(fetch_card)
        if self._connection.does_callee_resume or self.task_id:
            return True
        await revoke_hops(self._auth)
        if self.receipts:
            raise DelegationFailed(f"This agent was stopped while it sent a message to {self._auth.url}.")
        return False

    async def reattach(self, task_id: str) -> None:
        """Fetch the task first, because a stream is not opened for a task that is known to be paused."""
        self._remote_task.id = task_id
        self._connection.has_task = True

        async def fetch_task() -> None:
            async with self._connection.open_client() as client:
                await self._remote_task.apply_snapshot(await client.get_task(GetTaskRequest(id=task_id)))

        with self._translate_revocation():
            await self._connection.retry_during_outage(fetch_task)

    def serialize_result(self) -> str:
        result = SendMessageResponse(message=self.reply) if self.reply else SendMessageResponse(task=self.task)
        return base64.b64encode(result.SerializeToString()).decode()

    def restore_result(self, serialized: str, receipts: Iterable[Receipt], *, is_outcome_known: bool) -> None:
        """The result was verified before it was stored."""
        result = SendMessageResponse.FromString(base64.b64decode(serialized))
        if result.HasField("task"):
            self._remote_task.id = result.task.id
            self._remote_task.snapshot = result.task
        else:
            self._remote_task.reply = result.message
        self._auth.receipts |= {receipt.id: receipt for receipt in receipts}
        self._is_restored_outcome_known = is_outcome_known

    async def _revoke_after_failure(self) -> None:
        if not self._is_suspended():
            await super()._revoke_after_failure()

    async def _finalize_task(self) -> None:
        await super()._finalize_task()
        has_valid_result = self._remote_task.is_completed and not self._remote_task.signature_error
        if self._auth.issued and has_valid_result and not self._auth.revocation:
            # The result need not wait for the broker. If this agent crashes, its caller's revocation covers these hops.
            start_revocation_retries(self._auth, self._chain_id)
