"""One `approve`, `require`, `private_input` or `account` call, which may continue an interrupted execution's."""

import asyncio
import contextlib
import json
import math
import secrets
import time
from typing import NamedTuple

from hopseal.client.approval_request import AmountResolver, ApprovalProgress, ApprovalRequest, derive_request_key
from hopseal.errors import AlreadyRedeemed, NotApproved
from hopseal.secret import Secret
from hopseal.server.call_scope import CallScope
from hopseal.server.operation_log import ApprovalRecord, replay_withdrawal
from hopseal.server.state_store import StateUnavailable
from hopseal.wire import jose
from hopseal.wire.authorization_details import Details, Payment, build_match_key
from hopseal.wire.constants import RECONNECT_TIMEOUT_SECONDS
from hopseal.wire.tokens import Receipt


class Redemption(NamedTuple):
    receipt: Receipt
    secrets: dict[str, Secret]


async def approve_once(
    scope: CallScope, details: Details, *, key: str | None, resolve_amount: AmountResolver | None, timeout: float | None
) -> Receipt:
    """Raise AlreadyRedeemed if an earlier call of this task has redeemed the same details under the same `key`."""
    # Agents' databases hold match keys, so this formula must not change.
    scope_id = scope.id if key is None else scope.state.task_id
    match_key = jose.compute_digest(json.dumps([scope_id, key, build_match_key(details)]))
    call_digest = f"{match_key} up_to" if isinstance(details, Payment) and details.up_to else match_key
    record = scope.operation_log.claim_record(ApprovalRecord, call_digest)
    if record is None:
        # The broker knows a request key only within one chain, and a later chain may continue this task.
        if earlier_receipt := scope.state.redeemed.get(match_key):
            raise AlreadyRedeemed(earlier_receipt)
        request_key = match_key if key is None else derive_request_key(key)
        await _withdraw_superseded_approval(scope, request_key)
        record = _create_record(scope, call_digest, details, request_key)
        record.progress.requested_expiry = math.ceil(timeout) if timeout else None
    if record.receipt_id:
        return scope.state.receipts[record.receipt_id]
    redemption = await _redeem_approval(scope, record, match_key, resolve_amount)
    return redemption.receipt


async def approve_each_time(scope: CallScope, details: Details, *, has_secrets: bool) -> Redemption:
    """Request a new approval, unless this call continues one of an interrupted execution."""
    call_digest = jose.compute_digest(json.dumps(details.to_wire(), sort_keys=True))
    record = scope.operation_log.claim_record(ApprovalRecord, call_digest)
    if record and record.receipt_id and not has_secrets:
        return Redemption(scope.state.receipts[record.receipt_id], {})
    if record:
        redemption = await _redeem_approval(scope, record)
        if redemption.secrets or not has_secrets:
            return redemption
        # Secrets are never stored, and the broker has erased its copy, so the user is asked again.
        scope.operation_log.remove_record(record)
    return await _redeem_approval(scope, _create_record(scope, call_digest, details, secrets.token_urlsafe(16)))


async def _withdraw_superseded_approval(scope: CallScope, request_key: str) -> None:
    """Free a key that the interrupted execution used for other details. If it was redeemed, the broker keeps it."""
    if record := scope.operation_log.claim_open_approval(request_key):
        scope.state.inherited_tokens.append(record.progress.request_id)
        scope.operation_log.remove_record(record)
        await scope.revoke_inherited_token(record.progress.request_id)


def _create_record(scope: CallScope, call_digest: str, details: Details, request_key: str) -> ApprovalRecord:
    record = ApprovalRecord(call_digest, ApprovalProgress(request_key, details.to_wire()))
    if scope.operation_log.is_durable:  # Its first request is retried, so that a broker's restart does not fail it.
        record.progress.expires_at = int(time.time()) + RECONNECT_TIMEOUT_SECONDS
    scope.operation_log.add_record(record)
    return record


async def _redeem_approval(
    scope: CallScope, record: ApprovalRecord, match_key: str = "", resolve_amount: AmountResolver | None = None
) -> Redemption:
    if record.failure_reason:
        raise NotApproved(record.failure_reason)
    if record.is_withdrawn:
        await replay_withdrawal()
    record.receipt_id = ""
    approval = ApprovalRequest(scope.token_source, record.progress, resolve_amount, scope.is_suspended)
    scope.approvals.add(approval)
    try:
        if scope.operation_log.is_durable and not approval.request_id:
            await scope.save_checkpoint()
        receipt = await approval.wait_for_receipt(lambda notices: scope.publish_notices(approval, notices))
        record.receipt_id = receipt.id
        return Redemption(receipt, approval.secrets)
    except NotApproved as error:
        record.failure_reason = error.reason
        raise
    except BaseException as error:
        if scope.is_suspended():
            raise
        if isinstance(error, asyncio.CancelledError) and not scope.is_stopped:
            record.is_withdrawn = True
        elif not approval.may_be_redeemed:  # Otherwise only this record's idempotency key can get the receipt again.
            scope.operation_log.remove_record(record)
        raise
    finally:
        scope.approvals.remove(approval)
        if approval.receipt:
            scope.state.add_receipts([approval.receipt])
            if match_key:
                scope.state.redeemed[match_key] = approval.receipt
        # A redemption must reach the executor, which has yet to charge. The broker has the durable record of it.
        with contextlib.suppress(StateUnavailable) if approval.receipt else contextlib.nullcontext():
            await scope.publish_notices(approval, ())
