"""The lifecycle of one call: its operations in flight, their notices, and the revocation of what they issued."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, Protocol

from hopseal.cancellation import run_uncancellable
from hopseal.client.approval_request import ApprovalRequest
from hopseal.client.dpop_auth import HopAuth, HopsByMessage
from hopseal.client.token_source import TokenSource
from hopseal.errors import HopsealError, NoCaller, NotApproved
from hopseal.server.operation_log import DelegationRecord, OperationLog
from hopseal.server.task_state import TaskAuthorizationState
from hopseal.threads import run_on_loop
from hopseal.wire.tokens import Notice
lazy from hopseal.a2a.client.delegation import Delegation

log = logging.getLogger(__name__)

# A resumed execution that has waited this long in an operation is not what crashed its last worker.
STABLE_AFTER_SECONDS = 1


class TaskObserver(Protocol):
    """The A2A task that a call belongs to. A plain request has none."""

    def is_suspended(self) -> bool:
        """Whether another worker is to continue the call, so that nothing may be cancelled or revoked here."""

    async def on_notices_changed(self, notices: list[Notice]) -> None:
        """Receive all pending notices. An empty list means that the pause is over."""

    async def save_checkpoint(self) -> None:
        """Store the call's state where another worker can read it."""

    async def save_result(self, record_id: str, result: str) -> None:
        """Store a delegation's result for a resumed execution."""

    async def load_result(self, record_id: str) -> str | None:
        """Return what `save_result` stored."""


class CallScope:
    """Owns the approvals, delegations and hops of one `execute` or plain request, and ends them when it closes."""

    def __init__(
        self,
        token_source: TokenSource,
        state: TaskAuthorizationState,
        observer: TaskObserver | None = None,
        operation_log: OperationLog | None = None,
    ) -> None:
        self.id = state.task_id or secrets.token_urlsafe(16)
        self.token_source = token_source
        self.chain_id = token_source.chain_id
        self.state = state
        self.operation_log = operation_log or OperationLog(is_durable=False)
        self.approvals: set[ApprovalRequest] = set()
        self.hops_by_message = HopsByMessage()
        self._observer = observer
        self._operations: set[asyncio.Task[Any]] = set()
        self._notices_by_operation: dict[object, Sequence[Notice]] = {}
        self._auths: list[HopAuth] = []
        self.is_stopped = False
        self._loop = asyncio.get_running_loop()
        token_source.schedule_lease_refresh()

    def is_suspended(self) -> bool:
        return self._observer is not None and self._observer.is_suspended()

    def require_active(self) -> None:
        if self.is_stopped or self.is_suspended():
            raise NoCaller("This caller's work has ended. A worker that outlives it cannot act for its user.")

    def find_missing_scopes(self, scopes: Iterable[str]) -> set[str]:
        """Return those of `scopes` that the hop lacks. Raise NotApproved if the hop is revoked."""
        self.require_active()
        if self.token_source.agent._broker.feed.is_revoked(self.token_source.hop.id):
            raise NotApproved("cancelled")
        return set(scopes) - self.token_source.scopes

    def create_auth(
        self, url: str, scopes: Iterable[str] | None, *, on_issue: Callable[[], Awaitable[None]] | None = None
    ) -> HopAuth:
        self.require_active()
        source = self.token_source
        on_issue = on_issue or self.save_checkpoint
        auth = HopAuth(source.agent, source.build_grant, url, scopes, loop=self._loop, on_issue=on_issue)
        self._auths.append(auth)
        return auth

    def retain_waiting_callee(self, auth: HopAuth, task_id: str) -> None:
        """Keep the hops of a callee that needs input valid until this call's task ends."""
        self.state.awaiting_input[auth.url, task_id] = auth.issued
        self._auths.remove(auth)

    def list_revocable_tokens(self) -> list[str]:
        """List what to revoke so that this task can redeem nothing more. All are useless without the agent's key."""
        state = self.state
        tokens = [hop for auth in self._auths for hop in auth.issued]
        tokens += [hop for hops in state.awaiting_input.values() for hop in hops]
        tokens += [approval.request_id for approval in self.approvals if approval.request_id]
        tokens += self.operation_log.list_tokens_in_flight()
        tokens += [source.lease for source in (self.token_source, *state.sources) if source.lease]
        return list(dict.fromkeys([*tokens, *state.inherited_tokens]))

    async def run_operation[T](self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run an operation where `stop` can cancel it, whichever asyncio task or thread of the author's started it."""
        return await run_on_loop(self._loop, lambda: self._track_operation(start))

    async def publish_notices(self, operation: object, notices: Sequence[Notice]) -> None:
        """Replace the notices of `operation`, and save a checkpoint."""
        if notices:
            await self.token_source.ensure_lease()
            self._notices_by_operation[operation] = notices
        else:
            self._notices_by_operation.pop(operation, None)
        await self.save_checkpoint()
        if self._observer and not self.is_stopped:
            pending = {notice.approval_id: notice for group in self._notices_by_operation.values() for notice in group}
            await self._observer.on_notices_changed([pending[approval_id] for approval_id in sorted(pending)])

    async def save_checkpoint(self) -> None:
        if self._observer and not self._observer.is_suspended():
            await self._observer.save_checkpoint()

    async def save_result(self, record_id: str, result: str) -> None:
        if self._observer:
            await self._observer.save_result(record_id, result)

    async def load_result(self, record_id: str) -> str | None:
        return await self._observer.load_result(record_id) if self._observer else None

    async def await_cleanup(self, cleanup: Awaitable[object]) -> bool:
        """Return whether `cleanup` succeeded. Its HopsealError is logged and not raised."""
        try:
            await cleanup
        except HopsealError as error:
            log.warning("Could not revoke a hop in chain %s. %s", self.chain_id, error)
            return False
        return True

    def stop(self) -> None:
        """Cancel the operations in flight. From now on, none returns to the author's code."""
        self.is_stopped = True
        self.token_source.cancel_lease_refresh()
        for operation in self._operations:
            operation.cancel()

    async def close(self, *, is_task_ending: bool = True, is_completed: bool = False) -> bool:
        """Stop, and revoke what the call issued. Return whether the broker confirmed every revocation.

        A resumable call keeps its lease until `release_leases`, because it may yet have to run again.

        Args:
            is_task_ending: If false, callees that need input are retained for the task's next execution.
            is_completed: A completed task does not wait for revocations that are being retried in the background.
        """
        self.stop()
        if is_completed:
            self._auths = [auth for auth in self._auths if auth.revocation is None or auth.revocation.done()]
        state = self.state
        has_earlier_work = state.awaiting_input or state.sources or state.inherited_tokens
        has_own_work = self._operations or self._auths or self.token_source.is_leasing
        if has_own_work or has_earlier_work:
            return await run_uncancellable(self._close(is_task_ending))
        # The common case never suspends, so it cannot be cancelled and needs no asyncio task of its own.
        return await self._close(is_task_ending)

    async def release_leases(self) -> None:
        state = self.state
        while state.sources and not state.awaiting_input:
            await state.sources.pop().release()

    async def _close(self, is_task_ending: bool) -> bool:
        state = self.state
        if self._operations:
            await asyncio.wait(self._operations)
        callees = []
        tokens = list(state.inherited_tokens) if is_task_ending else []
        for record in self.operation_log.claim_unfinished_records():
            if isinstance(record, DelegationRecord):
                callees.append((record.url, record.task_id, record.hops))
            elif record.progress.request_id:
                state.inherited_tokens.append(record.progress.request_id)
                tokens.append(record.progress.request_id)
        while is_task_ending and state.awaiting_input:
            (url, task_id), hops = state.awaiting_input.popitem()
            callees.append((url, task_id, hops))
        if callees:
            await asyncio.gather(*(self._cancel_callee(*callee) for callee in callees))
        revocations = [auth.revoke() for auth in self._auths if auth.issued]
        revocations += [self.revoke_inherited_token(token) for token in tokens]
        confirmations = await asyncio.gather(*map(self.await_cleanup, revocations)) if revocations else []
        for auth in self._auths:
            state.add_receipts(auth.receipts.values())
        state.sources.append(self.token_source)
        if not self.operation_log.is_durable:
            await self.release_leases()
        self._observer = None  # A context that outlives the call must not keep its messages in memory.
        return all(confirmations)

    async def revoke_inherited_token(self, token: str) -> None:
        self.state.add_receipts(await self.token_source.agent._broker.revoke_and_list_receipts(token))
        self.state.inherited_tokens.remove(token)

    async def _cancel_callee(self, url: str, task_id: str, hops: list[str]) -> None:
        auth = HopAuth(self.token_source.agent, self.token_source.build_grant, url)
        auth.issued += hops
        self._auths.append(auth)
        delegation = Delegation(auth, self.chain_id, task_id)
        await self.await_cleanup(delegation.cancel())
        self.state.add_receipts(delegation.receipts)

    async def _track_operation[T](self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        self.require_active()
        operation = asyncio.create_task(start())
        self._operations.add(operation)
        operation.add_done_callback(self._operations.discard)
        if self.operation_log.resume_count:
            self.token_source.agent._start_background_task(self._reset_resume_count_if_stable(operation))
        try:
            result = await operation
        except asyncio.CancelledError:
            waiter = asyncio.current_task()
            if waiter and not waiter.cancelling():
                self.require_active()
            raise
        self.require_active()
        return result

    async def _reset_resume_count_if_stable(self, operation: asyncio.Task[Any]) -> None:
        await asyncio.wait([operation], timeout=STABLE_AFTER_SECONDS)
        if self.operation_log.resume_count and not operation.done():
            self.operation_log.resume_count = 0
            try:
                await self.save_checkpoint()
            except HopsealError as error:  # The next checkpoint includes it.
                log.warning("Could not save a checkpoint in chain %s. %s", self.chain_id, error)
