"""`ApprovalRequest`: requests one approval, waits for the user's decision, and redeems it."""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from hopseal.cancellation import run_uncancellable
from hopseal.client.token_source import TokenSource
from hopseal.errors import AlreadyRedeemed, BrokerError, BrokerUnavailable, HopsealError, NotApproved
from hopseal.secret import Secret
from hopseal.wire import constants, jose
from hopseal.wire.authorization_details import Details, Payment, build_match_key, parse_details
from hopseal.wire.tokens import Notice, Receipt

log = logging.getLogger(__name__)

POLL_SECONDS = 25
RETRY_SECONDS = 1
SLOT_POLL_SECONDS = 5
# A task that waits for a slot has no approval, so it cannot renew its lease. The wait must end within that hour.
SLOT_TIMEOUT_SECONDS = 50 * 60
_REASONS_BY_ERROR_CODE = {"access_denied": "denied", "expired_token": "expired", "invalid_grant": "cancelled"}

AmountResolver = Callable[[], Awaitable[Details]]  # Returns the details to redeem, after the user has approved.
NoticePublisher = Callable[[Sequence[Notice]], Awaitable[None]]


@dataclass
class _SlotQueue:
    """One path's requests in one chain that wait because of `max_pending`. Only the holder of `lock` polls."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    slot_released: asyncio.Event = field(default_factory=asyncio.Event)


# By event loop, issuer, agent ID, chain ID and path. A queue exists only while a request waits in it.
_slot_queues: WeakValueDictionary[tuple[object, ...], _SlotQueue] = WeakValueDictionary()


def derive_request_key(key: str) -> str:
    """Return the `request_key` for an explicit `key`. The broker scopes it to the chain and the requesting agent."""
    return jose.compute_digest(json.dumps(["key", key]))


@dataclass(slots=True)
class ApprovalProgress:
    """What another process needs to continue an ApprovalRequest. It is stored as JSON under these member names."""

    request_key: str
    details: dict[str, Any]
    requested_expiry: int | None = None
    generation: int = 0
    request_id: str = ""
    expires_at: int = 0  # Until when an outage is retried: the approval's expiry, once there is one.
    resolved_details: dict[str, Any] | None = None  # The exact amount of a payment that is `up_to`.
    # Constant across retries, to recover a lost response. Unique to this request, so that only one redeems.
    idempotency_key: str = field(default_factory=lambda: secrets.token_urlsafe(16))


class ApprovalRequest:
    """At most one approval under `request_key` is open or redeemed at a time, across all tasks and processes.

    The broker binds a key to one approval permanently, so the key is sent with a generation number. A request moves
    to the next generation only after the broker reports that the current one has closed without a redemption.
    """

    def __init__(
        self,
        token_source: TokenSource,
        progress: ApprovalProgress,
        resolve_details: AmountResolver | None = None,
        is_suspended: Callable[[], bool] = lambda: False,
    ) -> None:
        """If `is_suspended` returns True on a cancellation, the approval is left open for a resumed execution."""
        self.receipt: Receipt | None = None
        self.secrets: dict[str, Secret] = {}
        self._token_source = token_source
        self._broker = token_source.agent._broker
        self._progress = progress
        self._details = progress.details  # `progress.details` is replaced to join an earlier approval.
        self._resolve_details = None if progress.resolved_details else resolve_details
        self._is_suspended = is_suspended
        self._poll_interval = 1
        self._approval_token: str | None = None  # Retained while its redemption has no response.
        self.may_be_redeemed = bool(progress.request_id)

    @property
    def request_id(self) -> str:
        return self._progress.request_id

    async def wait_for_receipt(self, publish_notices: NoticePublisher) -> Receipt:
        """Return the receipt once the user has approved. On any exception or cancellation, withdraw the approval."""
        try:
            try:
                return await self._retry_until_expiry(publish_notices)
            finally:
                if self.request_id and self.receipt is None and not self._is_suspended():
                    await run_uncancellable(self._withdraw_approval())
                queue = _slot_queues.get(self._get_queue_key())
                if self.request_id and queue:
                    queue.slot_released.set()
        except (BrokerError, BrokerUnavailable) as error:
            translated_error = self._translate_error(error)
            if translated_error:
                raise translated_error from error
            raise

    def _translate_error(self, error: BrokerError | BrokerUnavailable) -> HopsealError | None:
        """Return the exception that replaces `error`, if any. It is NotApproved only if nothing was redeemed."""
        if self.receipt:
            return AlreadyRedeemed(self.receipt)
        if self.may_be_redeemed:
            return BrokerUnavailable(
                f"The outcome is unknown: an approval in chain {self._token_source.chain_id} may have been redeemed, "
                f"but the broker did not confirm it. Check the broker's receipts before paying again. {error}"
            )
        if isinstance(error, BrokerError):
            reason = error.answer.get("approval_state", error.answer.get("reason"))
            if reason in NotApproved.REASONS:
                return NotApproved(reason)
            if reason == "revoked" and self.request_id:
                return NotApproved("cancelled")
            if error.code in _REASONS_BY_ERROR_CODE:
                return NotApproved(_REASONS_BY_ERROR_CODE[error.code])
        is_undecided = isinstance(error, BrokerUnavailable) or _is_source_expired(error)
        if is_undecided and self.request_id and self._has_expired():
            return NotApproved("expired")
        return None

    def _has_expired(self) -> bool:
        return time.time() >= self._progress.expires_at

    async def _retry_until_expiry(self, publish_notices: NoticePublisher) -> Receipt:
        while True:
            try:
                # The broker accepts the same token again even after a revocation or expiry, unlike a new request.
                self._approval_token = self._approval_token or await self._acquire_approval_token(publish_notices)
                receipt = await run_uncancellable(self._redeem_token(self._approval_token))
                if receipt:
                    return receipt
            except BrokerError as error:
                if error.answer.get("approval_state") == "pending":  # The user has to reconnect an account.
                    continue
                raise
            except BrokerUnavailable as error:
                if self._has_expired():
                    raise
                await asyncio.sleep(min(error.retry_after, self._progress.expires_at - time.time()))
            await asyncio.sleep(RETRY_SECONDS)

    async def _acquire_approval_token(self, publish_notices: NoticePublisher) -> str:
        # An auth_req_id yields one token, which a failed attempt may have lost, so each attempt requests its own.
        await publish_notices(await self._request_approval())
        token = await self._wait_for_decision()
        if self._resolve_details is None:
            return token
        await publish_notices(())
        try:
            self._progress.resolved_details = (await self._resolve_details()).to_wire()
        except BrokerUnavailable as error:  # It would trigger a retry, and the `amount` callback must run only once.
            raise HopsealError(f"The amount callback failed. {error}") from error
        self._resolve_details = None
        return await self._acquire_approval_token(publish_notices)  # `token` may have expired during the callback.

    async def _request_approval(self) -> list[Notice]:
        try:
            return await run_uncancellable(self._send_request())
        except BrokerError as error:
            if error.answer.get("reason") != "too_many_pending":
                raise
        return await self._wait_for_slot()

    async def _wait_for_slot(self) -> list[Notice]:
        deadline = time.time() + SLOT_TIMEOUT_SECONDS
        queue = _slot_queues.setdefault(self._get_queue_key(), _SlotQueue())
        await self._token_source.ensure_lease()
        async with queue.lock:  # First in, first out, so the requests ahead reach their deadlines before this one.
            while time.time() < deadline:
                queue.slot_released.clear()
                try:
                    return await run_uncancellable(self._send_request())
                except BrokerError as error:
                    if _is_source_expired(error):
                        break
                    if error.answer.get("reason") != "too_many_pending":
                        raise
                except BrokerUnavailable:
                    if self.request_id:  # It has a slot, and only the notice could not be verified.
                        raise
                with contextlib.suppress(TimeoutError):  # A slot released in another process sets no event.
                    await asyncio.wait_for(queue.slot_released.wait(), SLOT_POLL_SECONDS)
        raise NotApproved("too_many_pending")

    def _get_queue_key(self) -> tuple[object, ...]:
        source = self._token_source
        return (asyncio.get_running_loop(), source.agent.issuer, source.agent.id, source.chain_id, source.hop.actors)

    async def _send_request(self) -> list[Notice]:
        response = await self._find_or_create_approval()
        self._progress.request_id = response["auth_req_id"]
        self._poll_interval = response["interval"]
        if response["approval_state"] == "redeemed":
            self._resolve_details = None
            self.may_be_redeemed = True
        # The notice has the exact expiry, whereas `expires_in` is rounded and at least one second.
        self._progress.expires_at = _read_expiry(response["notice"])
        if response["approval_state"] != "pending":
            return []
        try:
            return [await self._broker.read_notice(response["notice"], self._token_source.chain_id)]
        except jose.ExpiredToken:
            raise NotApproved("expired") from None

    async def _find_or_create_approval(self) -> Mapping[str, Any]:
        while True:
            form = {
                "login_hint_token": await self._token_source.get_credential(),
                "authorization_details": json.dumps([self._progress.details]),
                "request_key": f"{self._progress.request_key}.{self._progress.generation}",
                "requested_expiry": str(self._progress.requested_expiry or ""),
            }
            try:
                response = await self._broker.post("backchannel_authentication_endpoint", form)
            except BrokerError as error:
                if self.request_id or error.answer.get("reason") != "request_key_reused":
                    raise
                # After a denial, the broker rejects the next generation if it is for the same payment.
                if error.answer.get("earlier_state") not in ("cancelled", "expired", "denied"):
                    self._adopt_earlier_details(error)
                    continue
            else:
                if self.request_id or response["approval_state"] not in ("cancelled", "expired"):
                    return response
            self._progress.generation += 1
            self._progress.details = self._details

    def _adopt_earlier_details(self, error: BrokerError) -> None:
        """Join an open or redeemed approval that differs only in display text. Raise `error` for any other."""
        if "earlier_details" not in error.answer:
            raise error
        earlier_details = json.loads(error.answer["earlier_details"])[0]
        is_adopted = self._progress.details is not self._details
        if is_adopted or not _is_same_payment(parse_details(earlier_details), parse_details(self._details)):
            raise error
        self._progress.details = earlier_details

    async def _wait_for_decision(self) -> str:
        form = {"grant_type": constants.CIBA, "auth_req_id": self.request_id}
        while True:
            started_at = time.monotonic()
            try:
                # Even a 503 may have consumed the auth_req_id, so the retry is a new attempt.
                response = await self._broker.post("token_endpoint", form, wait=POLL_SECONDS, delays=())
                return str(response["access_token"])
            except BrokerError as error:
                # The broker sends slow_down with status 429, which BrokerClient raises as BrokerUnavailable.
                if error.code != "authorization_pending":
                    raise
            await asyncio.sleep(max(started_at + self._poll_interval - time.monotonic(), 0))

    async def _redeem_token(self, token: str) -> Receipt | None:
        """Return the receipt, or None if `token` expired before it reached the broker. The approval may be open."""
        form = {
            "token": token,
            "authorization_details": json.dumps([self._progress.resolved_details or self._details]),
            "idempotency_key": self._progress.idempotency_key,
        }
        self.may_be_redeemed = True
        try:
            response = await self._broker.post("approval_redemption_endpoint", form)
        except BrokerError as error:
            if error.code == "already_redeemed":
                self.receipt = await self._broker.read_receipt(error.answer["receipt"])
                raise AlreadyRedeemed(self.receipt) from None
            self._approval_token = None
            if "approval_state" in error.answer or error.code == "invalid_authorization_details":
                self.may_be_redeemed = False  # An earlier attempt sent the same details, so it was also rejected.
            elif error.code == "invalid_grant" and _read_expiry(token) <= time.time() + jose.CLOCK_LEAD:
                return None
            raise
        self.secrets = {name: Secret(str(value)) for name, value in response.pop("secrets", {}).items()}
        self.receipt = await self._broker.read_receipt(response["receipt"])
        return self.receipt

    async def _withdraw_approval(self) -> None:
        """Cancel the approval. If it may have been redeemed, the same request determines whether it was."""
        try:
            if not self.may_be_redeemed:
                await self._broker.revoke(self.request_id)
                return
            page = await self._broker.post("receipts_endpoint", {"token": self.request_id, "revoke": "true"})
            if page["receipts"]:
                self.receipt = await self._broker.read_receipt(page["receipts"][0])
            self.may_be_redeemed = False
        except (HopsealError, jose.InvalidToken) as error:  # Only this agent could redeem it, and it no longer will.
            log.warning("An approval in chain %s is left to expire. %s", self._token_source.chain_id, error)


def _read_expiry(token: str) -> int:
    """Return the `exp` of a JWT received directly from the broker. It only schedules retries, so it is unverified."""
    return jose.get_time_claim(jose.parse_unverified_claims(token), "exp")


def _is_same_payment(first: Details, second: Details) -> bool:
    """Whether both authorize the same transfer, whatever their `description` and `payee.name`."""
    if not (isinstance(first, Payment) and isinstance(second, Payment)):
        return False
    return build_match_key(first) == build_match_key(second) and first.up_to == second.up_to


def _is_source_expired(error: BrokerError) -> bool:
    """Whether the hop or lease has expired and cannot be renewed."""
    return error.code == "expired_login_hint_token" or error.answer.get("reason") == "not_renewable"
