"""The public view of one verified call: whom the running code acts for, and what it can do for them."""

# Keeps annotations as strings, so that `inspect.signature` works without the `a2a` extra.
from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextvars import ContextVar
from decimal import Decimal

lazy from a2a.types import Message

from hopseal.client.dpop_auth import HopAuth
from hopseal.errors import MissingScope, NoCaller, NotApproved
from hopseal.secret import AccountToken, Secret
from hopseal.server.approval_operation import Redemption, approve_each_time, approve_once
from hopseal.server.call_scope import CallScope
from hopseal.wire.authorization_details import Account, Action, Details, Payment, PrivateInput, StepUp
from hopseal.wire.constants import RECONNECT_TIMEOUT_SECONDS
from hopseal.wire.tokens import Receipt
lazy from hopseal.a2a.client.delegation import Delegation
lazy from hopseal.server.delegation_operation import DelegationOperation

_current_caller: ContextVar[Caller | None] = ContextVar("hopseal.caller", default=None)


def caller() -> Caller:
    """Return the caller of the running `execute` or plain request.

    Raises:
        NoCaller: The code is not guarded, or its `execute` or request has ended.
    """
    current_caller = _current_caller.get()
    if current_caller is None:
        raise NoCaller("There is no caller here. Serve this code with hopseal.a2a.serve or hopseal.Middleware.")
    current_caller._scope.require_active()
    return current_caller


@contextlib.contextmanager
def use_call_scope(scope: CallScope | None) -> Iterator[None]:
    """Make `hopseal.caller()` act in `scope`, or raise NoCaller if it is None."""
    reset_token = _current_caller.set(Caller(scope) if scope else None)
    try:
        yield
    finally:
        _current_caller.reset(reset_token)


class Caller:
    """One verified call, as `hopseal.caller()` returns it.

    It is usable until its `execute` or request ends. After that, every method raises NoCaller. A method that contacts
    the broker may also raise BrokerError or BrokerUnavailable.

    Attributes:
        principal: The user, or the agent, that the chain acts for.
        chain_id: The ID that all hops of the chain share.
        scopes: The scopes of the hop that this agent received.
        path: The IDs of the agents that the call came through, followed by this agent's.
        is_resumed: Whether this `execute` repeats one that a restart interrupted. See `serve(resume=True)`.
    """

    def __init__(self, scope: CallScope) -> None:
        hop = scope.token_source.hop
        self.principal = hop.principal
        self.chain_id = hop.chain_id
        self.scopes = hop.scopes
        self.path = (*hop.actors, scope.token_source.agent.id)
        self.is_resumed = scope.operation_log.is_resumed
        self._scope = scope

    def __repr__(self) -> str:
        return f"<Caller {self.principal} by {' > '.join(self.path)}>"

    async def require(self, *scopes: str, ask: bool = False) -> Receipt | None:
        """Check that the hop carries all of `scopes`.

        Args:
            scopes: The scopes that the next action needs.
            ask: Pause and request the missing scopes from the user. The approval is valid for this one call.

        Returns:
            The receipt if the user was asked, and otherwise None.

        Raises:
            MissingScope: A scope is missing and `ask` is false.
            NotApproved: The hop is revoked, or the user did not approve.
        """
        missing_scopes = self._scope.find_missing_scopes(scopes)
        if not missing_scopes:
            return None
        if not ask:
            raise MissingScope(missing_scopes)
        redemption = await self._request_approval(StepUp(" ".join(sorted(missing_scopes))), has_secrets=False)
        return redemption.receipt

    async def approve(
        self,
        details: Payment | Action,
        *,
        key: str | None = None,
        amount: Callable[[], Awaitable[str | Decimal]] | None = None,
        timeout: float | None = None,
    ) -> Receipt:
        """Pause until the user approves `details`, then redeem the approval. It returns at most once for each approval.

        Args:
            details: The payment or action to approve.
            key: Names one approval in the whole chain, such as an order's ID. Without it, equal details name the same
                approval within this task.
            amount: For a payment that is `up_to`. It is awaited after the user approves, and returns the amount to
                redeem.
            timeout: How many seconds the user has to decide, if less than the broker's `approval_seconds`.

        Returns:
            The broker's receipt. Use `receipt.id` as the idempotency key of the charge: a resumed execution gets the
            same receipt again.

        Raises:
            NotApproved: The approval was denied, expired or cancelled, or a limit rejected the request.
            AlreadyRedeemed: The same approval was redeemed before.
            TypeError: `details` has another type, or `amount` does not match `up_to`.
            ValueError: `timeout` is not a positive number.
        """
        if not isinstance(details, Payment | Action):
            raise TypeError("approve takes a hopseal.Payment or a hopseal.Action")
        is_up_to = isinstance(details, Payment) and details.up_to
        if is_up_to != (amount is not None):
            raise TypeError("pass amount= with a payment that is up_to, and with nothing else")
        if timeout is not None and not 0 < timeout < 10**9:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")

        async def resolve_amount() -> Details:
            assert amount is not None and isinstance(details, Payment)  # noqa: S101 - checked above
            return details.with_exact_amount(await amount())

        resolver = resolve_amount if is_up_to else None
        return await self._scope.run_operation(
            lambda: approve_once(self._scope, details, key=key, resolve_amount=resolver, timeout=timeout)
        )

    async def private_input(self, /, **labels: str) -> dict[str, Secret]:
        """Pause while the user enters values at the broker. No other agent receives them.

        Args:
            labels: The label that the user sees, by field name.

        Returns:
            The values, by field name.

        Raises:
            NotApproved: The request was denied, expired or cancelled.
        """
        return await self._request_secrets(PrivateInput(labels))

    async def account(self, connection: str, *scopes: str) -> AccountToken:
        """Pause until the user approves access to their account at a third party.

        Args:
            connection: The name of a `[connections]` table in the broker's config.
            scopes: The third party's scopes.

        Returns:
            The third party's access token.

        Raises:
            NotApproved: The request was denied, expired or cancelled.
        """
        return AccountToken(await self._request_secrets(Account(connection, " ".join(scopes))))

    async def delegate(
        self,
        url: str,
        message: str | Message,
        *,
        scopes: Iterable[str] | None = None,
        task: str | None = None,
        key: str | None = None,
        reconnect_timeout: float = RECONNECT_TIMEOUT_SECONDS,
    ) -> Delegation:
        """Send `message` to another agent for the same principal. The callee's pauses become this task's.

        Args:
            url: The callee's registered URL.
            message: Text, or an A2A `Message`.
            scopes: Downscopes the hop. The default is every scope that the edge allows.
            task: The ID of a callee's task that needs input, which `message` continues.
            key: Identifies this call to a resumed execution, whatever its `message`. Without it, calls match by
                their content and order.
            reconnect_timeout: How many seconds to wait for an unreachable callee, if it resumes its tasks.

        Returns:
            The delegation, once its task has completed or needs input.

        Raises:
            NotApproved: An approval further down the chain ended without a redemption.
            DelegationFailed: The callee was unreachable, rejected the call, or did not complete the task.
        """

        async def run_delegation() -> Delegation:
            operation = DelegationOperation(
                self._scope,
                url,
                message,
                scopes=scopes,
                task_id=task or "",
                key=key,
                reconnect_timeout=reconnect_timeout,
            )
            return await operation.run()

        return await self._scope.run_operation(run_delegation)

    def auth(self, url: str, *, scopes: Iterable[str] | None = None) -> HopAuth:
        """Return an `httpx.Auth` for an `httpx.AsyncClient`. Its hops are revoked when this caller ends.

        Args:
            url: The registered URL of an agent or service. Requests to any URL outside it raise HopsealError.
            scopes: Downscopes the hop.
        """
        return self._scope.create_auth(url, scopes)

    async def _request_approval(self, details: Details, *, has_secrets: bool) -> Redemption:
        return await self._scope.run_operation(lambda: approve_each_time(self._scope, details, has_secrets=has_secrets))

    async def _request_secrets(self, details: Details) -> dict[str, Secret]:
        redemption = await self._request_approval(details, has_secrets=True)
        if not redemption.secrets:  # The response was lost, and the broker erased the secrets before the retry.
            raise NotApproved("expired")
        return redemption.secrets
