"""One `delegate` call, which may continue an interrupted execution's."""

import asyncio
import contextlib
import uuid
from collections.abc import Iterable

from a2a.types import Message

from hopseal.a2a.client.delegation import Delegation, attach_outcome_to_errors
from hopseal.a2a.client.outgoing_messages import build_outgoing_message, compute_content_digest
from hopseal.a2a.client.relayed_delegation import RelayedDelegation
from hopseal.cancellation import run_uncancellable
from hopseal.client.dpop_auth import HopAuth
from hopseal.errors import DelegationFailed, HopsealError, NotApproved
from hopseal.server.call_scope import CallScope
from hopseal.server.operation_log import DelegationRecord, replay_withdrawal
from hopseal.wire.scopes import format_requested_scope


class DelegationOperation:
    def __init__(
        self,
        scope: CallScope,
        url: str,
        message: str | Message,
        *,
        scopes: Iterable[str] | None,
        task_id: str,
        key: str | None,
        reconnect_timeout: float,
    ) -> None:
        self._scope = scope
        self._log = scope.operation_log
        self._message = build_outgoing_message(message, task_id)
        self._has_own_message_id = isinstance(message, Message) and message.message_id == self._message.message_id
        scope_text = format_requested_scope(scopes)
        self._auth: HopAuth = scope.create_auth(url, scope_text or None, on_issue=self._record_hops)
        call_digest = ""
        if self._log.is_durable:
            identity = [self._auth.url, task_id, scope_text, key]
            call_digest = compute_content_digest(identity, self._message if key is None else None)
        record = self._log.claim_record(DelegationRecord, call_digest)
        if record is None:
            record = DelegationRecord(call_digest, self._auth.url, task_id, self._message.message_id)
            self._log.add_record(record)
        self._record = record
        self._message.message_id = record.message_id
        self._delegation = RelayedDelegation(
            self._auth,
            scope.chain_id,
            task_id,
            hops_by_message=scope.hops_by_message,
            reconnect_timeout=reconnect_timeout,
            is_resumable=self._log.is_durable,
            is_suspended=scope.is_suspended,
        )

    async def run(self) -> Delegation:
        if self._record.is_finished:
            await self._replay_result()
        else:
            await self._follow_task()
        return await self._delegation.result()

    async def _follow_task(self) -> None:
        scope, record, delegation = self._scope, self._record, self._delegation
        earlier_hops = record.hops or scope.state.awaiting_input.pop((record.url, record.task_id), [])
        may_be_delivered = bool(record.hops)
        self._auth.issued += earlier_hops
        record.hops = list(earlier_hops)
        try:
            await self._send_or_reattach(may_be_delivered)
            async with contextlib.aclosing(delegation.follow()) as updates:
                async for notices in updates:
                    await scope.publish_notices(delegation, notices)
            await self._record_result()
        except BaseException as error:
            if scope.is_suspended():
                raise
            with attach_outcome_to_errors(delegation):
                await run_uncancellable(self._cancel_and_record_failure(error))
                raise
        finally:
            scope.state.add_receipts(delegation.receipts)
            if delegation.needs_input:
                scope.retain_waiting_callee(self._auth, delegation.task_id)
            await scope.publish_notices(delegation, ())

    async def _send_or_reattach(self, may_be_delivered: bool) -> None:
        record, delegation = self._record, self._delegation
        if self._has_own_message_id:
            delegation.link_earlier_attempts(record.message_id)
        if record.is_delivered:
            await delegation.reattach(record.task_id)
        else:
            if may_be_delivered and not await delegation.prepare_resend():
                self._message.message_id = record.message_id = str(uuid.uuid4())
            await delegation.deliver(self._message, is_repeat=may_be_delivered)
            if delegation.task_id:
                record.task_id = delegation.task_id
                record.is_delivered = True
        if self._log.is_durable and not delegation.ended:
            await self._scope.publish_notices(delegation, delegation.notices)

    async def _record_hops(self) -> None:
        self._record.hops += [hop for hop in self._auth.issued if hop not in self._record.hops]
        await self._scope.save_checkpoint()

    async def _record_result(self) -> None:
        if self._log.is_durable:
            await self._scope.save_result(self._record.id, self._delegation.serialize_result())
            self._finish_record()

    async def _cancel_and_record_failure(self, error: BaseException) -> None:
        await self._scope.await_cleanup(self._delegation.cancel())
        if isinstance(error, NotApproved):
            self._record.failure_reason = error.reason
        elif isinstance(error, DelegationFailed):
            self._record.failure_message = str(error.args[0])
        elif isinstance(error, asyncio.CancelledError) and not self._scope.is_stopped:
            self._record.is_withdrawn = True
        elif self._delegation.receipts or not self._delegation.is_outcome_known:
            self._record.failure_message = f"The call to {self._record.url} was stopped before this task resumed."
        else:  # Nothing was paid, so a resumed execution may make the call again.
            self._log.remove_record(self._record)
        self._finish_record()

    def _finish_record(self) -> None:
        self._scope.state.add_receipts(self._delegation.receipts)
        self._record.receipt_ids = [receipt.id for receipt in self._delegation.receipts]
        self._record.is_outcome_known = self._delegation.is_outcome_known
        self._record.is_finished = True
        self._record.hops = []  # Any that are not yet revoked are among the task's revocable tokens.

    async def _replay_result(self) -> None:
        record, state = self._record, self._scope.state
        if record.is_withdrawn:
            await replay_withdrawal()
        receipts = [state.receipts[receipt_id] for receipt_id in record.receipt_ids]
        error: HopsealError
        if record.failure_reason:
            error = NotApproved(record.failure_reason)
        elif record.failure_message:
            error = DelegationFailed(record.failure_message)
        elif serialized_result := await self._scope.load_result(record.id):
            self._delegation.restore_result(serialized_result, receipts, is_outcome_known=record.is_outcome_known)
            return
        else:
            error = DelegationFailed(f"The stored result of the call to {record.url} has expired with its chain.")
        error.receipts = tuple(receipts)
        error.is_outcome_known = record.is_outcome_known
        raise error
