"""Requesting, deciding and redeeming approvals.

A function that takes a `Connection` is a transaction function. Write transactions are serialized across all
processes, so what it reads still holds when it commits. A revocation cancels the open approvals below it in its own
transaction, so after the request only the approval's state has to be checked.
"""

import json
import logging
import secrets
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection

from hopseal.wire.authorization_details import Details
from hopseal.wire.jose import compute_digest
from hopseal.wire.tokens import Receipt
from hopseal_broker.approvals import checks, current_policy
from hopseal_broker.approvals.handler import TransactionRunner
from hopseal_broker.approvals.registry import create_handler
from hopseal_broker.broker import Broker
from hopseal_broker.config import Config
from hopseal_broker.errors import AlreadyRedeemed, InvalidAuthorizationDetails, InvalidGrant, InvalidRequest
from hopseal_broker.rules import approval_limits
from hopseal_broker.rules.approvals import OPEN, ApprovalState, build_nonce, compute_expiry
from hopseal_broker.rules.downscoping import Token
from hopseal_broker.rules.forms import Form
from hopseal_broker.rules.ids import generate_id
from hopseal_broker.store.approvals import (
    approval_secrets,
    audit_events,
    budgets,
    notification_queue,
    request_history,
    requests,
    transitions,
)
from hopseal_broker.store.engine import change_events
from hopseal_broker.store.models import Approval, AuthRequest
from hopseal_broker.store.oauth import bulk_revocation, chains, revocations, tokens
from hopseal_broker.store.users.passkeys import Assertion, record_passkey_use

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalRequest:
    """The parameters of a backchannel request that has passed `checks.validate_request`."""

    source: Token
    asker: str
    details: Details
    binding_message: str | None
    request_key: str | None
    requested_seconds: int | None
    wants_id_token: bool


class RequestResult(NamedTuple):
    approval: Approval
    auth_req_id: str


class RedemptionResult(NamedTuple):
    receipt: str
    secrets: dict[str, Any] | None


async def request_approval(
    config: Config, runner: TransactionRunner, request: ApprovalRequest, *, now: float
) -> RequestResult:
    """Creates an approval, or finds the one with the same `request_key`, and issues an `auth_req_id` for it."""
    requested = _build_approval(config, request, now=now)
    auth_req_id = secrets.token_urlsafe(32)
    approval = await runner.write(
        _commit_request, config, request, requested, auth_req_digest=compute_digest(auth_req_id), now=now
    )
    if not _is_same_request(approval, requested):
        raise _build_conflict_error(approval, requested)
    log.info("Requested the approval %s.", approval.id)
    return RequestResult(approval, auth_req_id)


def _build_approval(config: Config, request: ApprovalRequest, *, now: float) -> Approval:
    source = request.source
    return Approval(
        id=generate_id(now),
        chain_id=source.chain_id,
        principal=source.principal,
        asker=request.asker,
        request_key=request.request_key,
        path=" ".join(source.path),
        details=request.details.to_wire(),
        fingerprint=checks.compute_fingerprint(request.details, source),
        minor_units=create_handler(request.details).get_minor_units(),
        binding_message=request.binding_message,
        nonce=build_nonce(secrets.token_urlsafe(32), request.binding_message),
        asked_at=int(now),
        expires_at=compute_expiry(config, source, requested_seconds=request.requested_seconds, now=now),
    )


def _commit_request(
    connection: Connection,
    config: Config,
    request: ApprovalRequest,
    requested: Approval,
    *,
    auth_req_digest: str,
    now: float,
) -> Approval:
    """Returns `requested`, or the existing approval with its `request_key`, even if that one conflicts with it.

    Raising on a conflict would roll back the expiry that the error's `earlier_state` reports.
    """
    requested.lineage = tokens.require_live(connection, request.source).lineage
    # A client that is told "expired" may request the payment again, so no replica's clock may still redeem this one.
    transitions.expire_approvals(connection, requested.chain_id, now=now)
    approval = requests.find_by_request_key(connection, requested)
    if approval is None:
        approval = requested
        _create_approval(connection, config, approval, request.details, now=now)
    elif _is_same_request(approval, requested):
        _extend_lineage(connection, approval, requested.lineage_ids)
    else:
        return approval
    auth_request = AuthRequest(
        digest=auth_req_digest,
        approval_id=approval.id,
        wants_id_token=request.wants_id_token,
        keep_until=request.source.chain_expires_at,
    )
    requests.insert_auth_request(connection, auth_request)
    return approval


def _create_approval(
    connection: Connection, config: Config, approval: Approval, details: Details, *, now: float
) -> None:
    handler = create_handler(details)
    history = request_history.read_request_history(connection, approval, config, now=now)
    approval_limits.check_approval_limits(config, history)
    chain = requests.get_chain_summary(connection, approval.chain_id)
    if chain.budget is not None:
        committed_units = budgets.sum_committed_units(connection, approval.chain_id, now=now)
        handler.check_budget(chain.budget, committed_units=committed_units)
    handler.prepare_approval(connection, approval)
    requests.insert_approval(connection, approval)
    audit_events.append_event(connection, approval.id, audit_events.REQUESTED, now=now)
    if not chain.is_retained:
        chains.mark_as_retained(connection, approval.chain_id)
    notification_queue.enqueue_notifications(connection, approval, config.notify, now=now)
    inbox_topic = change_events.build_inbox_topic(approval.principal)
    change_events.publish_events(connection, [inbox_topic], now=now, approval_paths={approval.id: approval.path})


def _extend_lineage(connection: Connection, approval: Approval, source_lineage: list[str]) -> None:
    """Revoking any token that requested the approval must cancel it, and listing below any must find its receipt."""
    token_ids = list(dict.fromkeys(approval.lineage_ids + source_lineage))
    if token_ids == approval.lineage_ids or approval.state not in (*OPEN, ApprovalState.REDEEMED):
        return
    if len(token_ids) > requests.MAX_LINEAGE_LENGTH:
        raise InvalidRequest(
            f"This request_key was repeated with more than {requests.MAX_LINEAGE_LENGTH} tokens, and its approval is "
            f"{approval.state}. Repeat it with a token that was used before."
        )
    requests.update_lineage(connection, approval.id, token_ids)


def _is_same_request(existing: Approval, requested: Approval) -> bool:
    return existing.details == requested.details and existing.path == requested.path


def _build_conflict_error(existing: Approval, requested: Approval) -> InvalidRequest:
    # The member is not `approval_state`, which clients read as the state of the approval that they requested.
    if existing.path != requested.path:
        description = "This request_key was used in this chain along another path."
        return InvalidRequest(description, reason="request_key_reused", earlier_state=existing.state)
    return InvalidRequest(
        "This request_key was used in this chain with other details.",
        reason="request_key_reused",
        earlier_state=existing.state,
        earlier_details=json.dumps([existing.details], ensure_ascii=False),
    )


async def approve_request(broker: Broker, approval: Approval, assertion: Assertion, form: Form) -> bool:
    """Returns False unless `approval` is still pending with the nonce that the verified `assertion` signed."""
    user_input = create_handler(approval.requested_details).collect_user_input(form)
    ciphertext = None
    if user_input is not None:
        purpose = approval_secrets.build_encryption_purpose(approval.id)
        ciphertext = broker.vault.encrypt(purpose, json.dumps(user_input).encode())
    return await broker.store.write(_commit_approval, approval, assertion, ciphertext, now=time.time())


def _commit_approval(
    connection: Connection, approval: Approval, assertion: Assertion, ciphertext: str | None, *, now: float
) -> bool:
    # Leaving the pending state is what consumes the WebAuthn challenge.
    if not requests.mark_approved(connection, approval, assertion.evidence, now=now):
        return False
    audit_events.append_approved_event(connection, approval, assertion.evidence["credential_id"], now=now)
    approval_secrets.save_secrets(connection, approval.id, ciphertext, expires_at=approval.expires_at)
    record_passkey_use(connection, assertion, now=now)
    return True


async def deny_request(broker: Broker, approval: Approval) -> bool:
    """Returns False unless `approval` was pending."""
    return await broker.store.write(_commit_denial, approval, now=time.time())


async def deny_and_revoke_chain(broker: Broker, approval: Approval) -> None:
    """Revokes the chain in any state of `approval`, so that an agent cannot avoid it by cancelling its request."""
    await broker.store.write(_commit_denial_and_revocation, approval, now=time.time())


def _commit_denial(connection: Connection, approval: Approval, *, now: float) -> bool:
    if not requests.mark_denied(connection, approval.id, now=now):
        return False
    audit_events.append_event(connection, approval.id, audit_events.DENIED, now=now)
    return True


def _commit_denial_and_revocation(connection: Connection, approval: Approval, *, now: float) -> None:
    _commit_denial(connection, approval, now=now)
    chain = chains.get_chain(connection, approval.chain_id)
    if chain is not None:
        bulk_revocation.revoke_chain(connection, chain, by=approval.principal, now=now)


async def redeem_approval(
    broker: Broker,
    runner: TransactionRunner,
    approval: Approval,
    actual: Details,
    *,
    idempotency_key: str,
    token_expires_at: int,
    now: float,
) -> RedemptionResult:
    """Redeems `approval` at most once. A retry with the same `idempotency_key` returns the same receipt."""
    redeemed_details = checks.validate_redemption_details(approval.requested_details, actual)
    handler = create_handler(redeemed_details)
    minor_units = handler.get_minor_units()

    async def commit_redemption(ciphertext: str | None, timestamp: float) -> tuple[Approval, str | None]:
        receipt = _sign_receipt(broker, approval, redeemed_details, now=timestamp)
        redemption = requests.Redemption(idempotency_key, receipt, minor_units)
        return await runner.write(
            _commit_redemption, approval, redemption, ciphertext, secrets_expire_at=token_expires_at, now=timestamp
        )

    if approval.compute_state(now) == ApprovalState.APPROVED:
        await current_policy.check_approval(broker, approval)
        async with handler.release_secrets(broker, approval, runner) as new_ciphertext:
            now = time.time()  # The handler may have waited for a third party.
            current, ciphertext = await commit_redemption(new_ciphertext, now)
    else:
        current, ciphertext = await commit_redemption(None, now)

    if current.receipt is None:
        state = current.compute_state(now)
        raise InvalidGrant(f"The approval is {state}. Nothing was spent.", approval_state=state)
    if current.idempotency_key != idempotency_key:
        description = "The approval was redeemed under another idempotency_key. Do not act on it again."
        raise AlreadyRedeemed(description, receipt=current.receipt)
    if current.minor_units != minor_units:
        raise InvalidAuthorizationDetails("This idempotency_key redeemed another amount. No more was spent.")
    log.info("Redeemed the approval %s.", current.id)
    if ciphertext is None:
        return RedemptionResult(current.receipt, None)
    plaintext = broker.vault.decrypt(approval_secrets.build_encryption_purpose(current.id), ciphertext)
    return RedemptionResult(current.receipt, json.loads(plaintext))


def _sign_receipt(broker: Broker, approval: Approval, redeemed_details: Details, *, now: float) -> str:
    claims = {
        **approval.build_statement(),
        "jti": approval.id,
        "iat": int(now),
        "redeemed": redeemed_details.to_wire(),
        "assertion": approval.assertion,
    }
    if approval.binding_message:
        claims["binding_message"] = approval.binding_message
    if approval.wider_scope:
        claims["wider_scope"] = approval.wider_scope
    return broker.keys.sign(Receipt.typ, claims)


def _commit_redemption(
    connection: Connection,
    approval: Approval,
    redemption: requests.Redemption,
    new_ciphertext: str | None,
    *,
    secrets_expire_at: int,
    now: float,
) -> tuple[Approval, str | None]:
    """Returns the current row, whose `idempotency_key` identifies the successful redemption, and its secrets."""
    # If the user approved only after `approval` was read, the receipt lacks the passkey assertion.
    if approval.state == ApprovalState.APPROVED and requests.mark_redeemed(connection, approval, redemption, now=now):
        audit_events.append_event(connection, approval.id, audit_events.REDEEMED, now=now)
        approval_secrets.save_secrets(connection, approval.id, new_ciphertext, expires_at=secrets_expire_at)
    current = requests.reload_approval(connection, approval)
    ciphertext = approval_secrets.get_secrets(connection, current.id, now=now)
    # After a revocation a retry still gets its receipt, which is evidence, but no secret, which grants access.
    if ciphertext and revocations.find_revoked_ids(connection, current.lineage_ids):
        return current, None
    return current, ciphertext
