"""The public handle of a task that was delegated to another agent."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Iterator
from typing import Self

from a2a.helpers import get_text_parts
from a2a.types import (
    AgentCard,
    CancelTaskRequest,
    GetTaskRequest,
    Message,
    SendMessageRequest,
    StreamResponse,
    Task,
    TaskState,
)

from hopseal.a2a.client.connection import CalleeConnection, CalleeUnreachable
from hopseal.a2a.client.follow_up import AnsweredQuestion, is_duplicate_answer
from hopseal.a2a.client.hop_revocation import revoke_hops, try_revoke_hops
from hopseal.a2a.client.outgoing_messages import build_outgoing_message
from hopseal.a2a.client.remote_task import RemoteTask
from hopseal.a2a.client.response_limits import ResponseRejected
from hopseal.a2a.client.task_watcher import TaskWatcher
from hopseal.a2a.protocol import consent_extension
from hopseal.client.dpop_auth import HopAuth, HopsByMessage
from hopseal.errors import BrokerError, BrokerUnavailable, DelegationFailed, HopsealError, NotApproved
from hopseal.wire.constants import RECONNECT_TIMEOUT_SECONDS
from hopseal.wire.tokens import Notice, Receipt

log = logging.getLogger(__name__)

# A callee may do all its work, or wait for capacity to request an approval, before it creates a task.
SEND_TIMEOUT_SECONDS = 3600
CANCEL_TIMEOUT_SECONDS = 15


class Delegation:
    """A task at another agent (the callee), as its caller sees it.

    Get one from `Caller.delegate`, `Chain.send` or `Chain.tasks`; the constructor is not public API.

    The callee supplies `task`, `reply` and `text`. The broker signs `notices` and `receipts`, and they are verified
    for this chain. Every `HopsealError` that a method raises carries `receipts` and `is_outcome_known`.
    """

    def __init__(
        self,
        auth: HopAuth,
        chain_id: str,
        task_id: str | None = None,
        *,
        hops_by_message: HopsByMessage | None = None,
        reconnect_timeout: float = RECONNECT_TIMEOUT_SECONDS,
    ) -> None:
        self._auth = auth
        self._chain_id = chain_id
        self._hops_by_message = HopsByMessage() if hops_by_message is None else hops_by_message
        self._connection = CalleeConnection(auth, has_task=bool(task_id), reconnect_timeout=reconnect_timeout)
        self._remote_task = RemoteTask(self._connection, chain_id, task_id or "")
        self._watcher = TaskWatcher(self._connection, self._remote_task)

    @property
    def task_id(self) -> str:
        """The ID of the callee's task, or an empty string if the callee has not created one."""
        return self._remote_task.id

    @property
    def task(self) -> Task | None:
        """The latest snapshot of the callee's task, or None if none has been received."""
        return self._remote_task.snapshot

    @property
    def reply(self) -> Message | None:
        """The callee's message if it responded without creating a task, and otherwise None."""
        return self._remote_task.reply

    @property
    def notices(self) -> tuple[Notice, ...]:
        """The notices of the approvals that the task is waiting for."""
        return self._remote_task.notices

    @property
    def card(self) -> AgentCard | None:
        """The callee's card, verified against the broker's directory. None before the first request."""
        return self._connection.card

    @property
    def receipts(self) -> tuple[Receipt, ...]:
        """The receipts of the approvals that were redeemed below this task.

        Until `is_outcome_known` is true, the list depends on what the callee reports, and may be incomplete.
        """
        receipts_by_id = self._auth.receipts
        if not (self.is_outcome_known and self._remote_task.are_all_hops_known):
            receipts_by_id = receipts_by_id | self._remote_task.claimed_receipts
        return tuple(receipts_by_id.values())

    @property
    def is_outcome_known(self) -> bool:
        """Whether `receipts` is final: the broker has revoked this task's hops and listed the redemptions below them.

        If the task may have other hops, it must also have been seen to end, with no receipt from another chain.
        """
        if self._auth.issued:
            return False
        if self._remote_task.are_all_hops_known:
            return True
        return self.ended and not self._remote_task.has_receipt_of_other_chain

    @property
    def needs_input(self) -> bool:
        """Whether the task waits for another message: INPUT_REQUIRED, or an AUTH_REQUIRED that is not Hopseal's."""
        return self._remote_task.needs_input

    @property
    def ended(self) -> bool:
        """Whether the task is in a terminal state, or the callee responded with a message and no task."""
        return self._remote_task.has_ended

    @property
    def text(self) -> str:
        """The text of `reply`, or of a completed task's artifacts, or else of the task's status message."""
        if self.reply is not None:
            return "\n".join(get_text_parts(self.reply.parts))
        if self.task is None:
            return ""
        if self._remote_task.is_completed:
            # The text parts of one artifact are chunks, which may end anywhere, even inside a number.
            chunk_lists = [get_text_parts(artifact.parts) for artifact in self.task.artifacts]
            artifact_texts = ["".join(chunks) for chunks in chunk_lists if chunks]
            if artifact_texts:
                return "\n".join(artifact_texts)
        return "\n".join(get_text_parts(self.task.status.message.parts))

    async def send(self, message: str | Message) -> None:
        """Send the first message, or a follow-up message to a task that needs input.

        It is sent again only to a callee that resumes its tasks, which runs each `messageId` once.

        After a follow-up message, this returns once the callee has replaced the status that requested the input.

        Args:
            message: Text, or an A2A `Message`, which is copied. Its `message_id`, if set, is an idempotency key.

        Raises:
            TypeError: `message` is neither a `str` nor a `Message`.
            DelegationFailed: The callee is unreachable or rejected the request, or its card or response is invalid.
            BrokerError: The broker rejected the request for a hop to the callee.
            BrokerUnavailable: The broker is unreachable.
        """
        outgoing = build_outgoing_message(message, self.task_id)
        if isinstance(message, Message) and message.message_id == outgoing.message_id:
            self._link_earlier_attempts(outgoing.message_id)
        with attach_outcome_to_errors(self):
            await self._send_message(outgoing)

    async def follow(self) -> AsyncGenerator[tuple[Notice, ...]]:
        """Watch the task until it ends or needs input. A task that ends without completing raises nothing here.

        Yields:
            The notices of all pending approvals, each time that they change.

        Raises:
            NotApproved: The chain was revoked. The reason is "cancelled".
            DelegationFailed: The callee stayed unreachable, or its response or artifact signature is invalid.
            BrokerError: The broker rejected the request for a hop to the callee.
            BrokerUnavailable: The broker stayed unreachable.
        """
        yielded_notices: tuple[Notice, ...] = ()
        with attach_outcome_to_errors(self), self._translate_revocation():
            try:
                async with contextlib.aclosing(self._watch_task()) as updates:
                    async for _ in updates:
                        if self.notices != yielded_notices:
                            yielded_notices = self.notices
                            yield yielded_notices
                if self._remote_task.signature_error:
                    raise self._remote_task.signature_error
            except DelegationFailed, BrokerError:
                # The task's outcome will not be observed, so it must not redeem further approvals.
                await self._revoke_after_failure()
                raise

    async def result(self) -> Self:
        """Wait until the task completes or needs input.

        Returns:
            This delegation. Check `needs_input` to distinguish the two cases.

        Raises:
            NotApproved: An approval below the task was not granted, or the chain was revoked.
            DelegationFailed: The task ended in another state, the callee stayed unreachable, or its response or
                artifact signature is invalid.
            BrokerError: The broker rejected the request for a hop to the callee.
            BrokerUnavailable: The broker stayed unreachable.
        """
        async for _ in self.follow():
            pass
        if self.task is None or self.reply or self.needs_input or self._remote_task.is_completed:
            return self
        reason = consent_extension.read_extension_data(self.task.status).get("reason")
        with attach_outcome_to_errors(self):
            if isinstance(reason, str) and reason in NotApproved.REASONS:
                raise NotApproved(reason)
            state_name = TaskState.Name(self.task.status.state)
            raise DelegationFailed(f"The task at {self._auth.url} ended as {state_name}: {self.text[:300]!r}")

    async def cancel(self) -> None:
        """Request cancellation of the task, then revoke its hops. After this, nothing can be redeemed under them.

        If the callee does not confirm the cancellation, a warning is logged and the hops are still revoked.

        Raises:
            BrokerError: The broker rejected the revocation.
            BrokerUnavailable: The broker is unreachable, so the hops may still be valid. Call this again.
        """
        try:
            if self.task_id and not self.ended:
                async with asyncio.timeout(CANCEL_TIMEOUT_SECONDS):
                    await self._request_cancellation()
        except (HopsealError, TimeoutError) as error:
            log.warning("%s did not confirm a cancellation in chain %s: %r", self._auth.url, self._chain_id, error)
        finally:
            with attach_outcome_to_errors(self):
                await revoke_hops(self._auth)

    async def _request_cancellation(self) -> None:
        async with self._connection.open_client(read_timeout=CANCEL_TIMEOUT_SECONDS) as client:
            try:
                await self._remote_task.apply_snapshot(await client.cancel_task(CancelTaskRequest(id=self.task_id)))
            except Exception:  # The task may have just ended, and its final status may hold receipts.
                await self._remote_task.apply_snapshot(await client.get_task(GetTaskRequest(id=self.task_id)))

    def _link_earlier_attempts(self, message_id: str) -> None:
        """A repeated messageId returns the task of the first message, which was sent with other hops."""
        self._remote_task.are_all_hops_known = False
        self._hops_by_message.link_attempt(self._auth, message_id)

    @contextlib.contextmanager
    def _translate_revocation(self) -> Iterator[None]:
        try:
            yield
        except BrokerError as error:
            if error.answer.get("reason") == "revoked":
                raise NotApproved("cancelled") from error
            raise

    async def _revoke_after_failure(self) -> None:
        await try_revoke_hops(self._auth, self._chain_id)

    async def _send_message(self, message: Message, *, is_repeat: bool = False) -> None:
        request = SendMessageRequest(message=message, configuration={"return_immediately": True})
        self._connection.extension_uris.update(message.extensions)
        previous_task: Task | None = None

        async def send_request() -> StreamResponse:
            nonlocal previous_task
            async with self._connection.open_client(read_timeout=SEND_TIMEOUT_SECONDS) as client:
                if self.task_id and previous_task is None:
                    previous_task = await client.get_task(GetTaskRequest(id=self.task_id))
                history = previous_task.history if is_repeat and previous_task else ()
                if any(earlier.message_id == message.message_id for earlier in history):
                    return StreamResponse(task=previous_task)
                (response,) = [event async for event in client.send_message(request)]
                return response

        try:
            response = await self._connection.retry_during_outage(send_request)
            if response.HasField("task") and not response.task.id:
                raise ResponseRejected(f"The response from {self._auth.url} holds a task with no ID.")
        except BaseException as error:
            # The callee may be running a task whose ID is unknown here, or whose responses cannot be read.
            if not self.task_id or isinstance(error, ResponseRejected):
                await self._revoke_after_failure()
            raise

        if response.HasField("task"):
            if (
                previous_task is not None
                and consent_extension.needs_input(previous_task.status)
                and not is_duplicate_answer(message.message_id, previous_task, response.task)
            ):
                self._remote_task.answered_question = AnsweredQuestion(previous_task.status)
            # Verification may need a request to the callee or the broker, which `follow` retries.
            with contextlib.suppress(CalleeUnreachable, BrokerUnavailable):
                await self._remote_task.apply_snapshot(response.task)
            await self._wait_for_new_status()
        else:
            self._remote_task.reply = response.message
        if self.ended:
            await self._finalize_task()

    async def _wait_for_new_status(self) -> None:
        """Runs within `send`, because a Delegation that is resumed later cannot know which question was answered."""
        if not self._remote_task.answered_question:
            return
        # The message was delivered, so `send` succeeds. `follow` gets the same error again, and revokes the hops.
        with contextlib.suppress(HopsealError):
            async with contextlib.aclosing(self._watch_task()) as updates:
                async for _ in updates:
                    if not self._remote_task.answered_question:
                        return

    async def _watch_task(self) -> AsyncGenerator[None]:
        """Yield after each update. The last yield follows the finalization of a task that has ended."""
        async with contextlib.aclosing(self._watcher.watch_task()) as updates:
            async for _ in updates:
                yield
        if self.ended:
            await self._finalize_task()
        yield

    async def _finalize_task(self) -> None:
        """Revoke the hops, which lists the receipts. A completed task needs this too: a callee can omit a receipt."""
        if not self._auth.revocation:
            await try_revoke_hops(self._auth, self._chain_id)


@contextlib.contextmanager
def attach_outcome_to_errors(delegation: Delegation) -> Iterator[None]:
    """Copy the `receipts` and `is_outcome_known` of `delegation` to a HopsealError that is raised in the block."""
    try:
        yield
    except HopsealError as error:
        error.receipts = delegation.receipts
        error.is_outcome_known = delegation.is_outcome_known
        raise
