"""The approval page. Viewing or denying requires the principal's session, and approving also requires a passkey."""

import time

from fastapi import APIRouter, Response

from hopseal.wire.jose import compute_digest
from hopseal_broker.approvals import current_policy, service
from hopseal_broker.approvals.registry import create_handler
from hopseal_broker.errors import OAuthError, PageError
from hopseal_broker.observability import request_context
from hopseal_broker.pages import sse
from hopseal_broker.pages.authentication import webauthn_ceremonies
from hopseal_broker.pages.context import PageContext, PageContextDependency
from hopseal_broker.pages.routes import first_passkey
from hopseal_broker.rules.approvals import OPEN, ApprovalState, compute_challenge
from hopseal_broker.rules.ids import is_id
from hopseal_broker.store.approvals import requests
from hopseal_broker.store.approvals.chain_payments import OtherPayments
from hopseal_broker.store.models import Approval, UserSession
from hopseal_broker.store.oauth import revocations
from hopseal_broker.store.users import passkeys

router = APIRouter(prefix="/approvals/{approval_id}")


@router.get("")
async def show_approval(page_context: PageContextDependency, approval_id: str) -> Response:
    session = await page_context.require_session()
    approval = await get_owned_approval(page_context, session, approval_id)
    card = await _render_approval_card(page_context, approval)
    offer = None
    if approval.compute_state(time.time()) == ApprovalState.PENDING:
        offer = await first_passkey.get_enrolment_offer(page_context, session)
    return page_context.render_page(
        "approval", back=f"/approvals/{approval.id}", approval=approval, card=card, offer=offer
    )


@router.get("/events")
async def stream_approval_events(page_context: PageContextDependency, approval_id: str) -> Response:
    async def render_card(session: UserSession) -> sse.Fragment:
        return await _render_approval_card(page_context, await get_owned_approval(page_context, session, approval_id))

    return await sse.stream_fragments(page_context, render_card)


@router.post("/approve")
async def approve_request(page_context: PageContextDependency, approval_id: str) -> Response:
    form = await page_context.read_form()
    approval = await get_owned_approval(page_context, await page_context.require_session(), approval_id)
    if approval.compute_state(time.time()) == ApprovalState.PENDING:
        await _check_current_policy(page_context, approval)
    assertion = await webauthn_ceremonies.verify_assertion(
        page_context.broker,
        form["credential"],
        challenge=compute_challenge(approval.build_statement()),
        principal=approval.principal,
    )
    if not await service.approve_request(page_context.broker, approval, assertion, form):
        current = await page_context.store.read(requests.get_approval, approval.id)
        raise _build_not_pending_error(current or approval)
    return Response(status_code=204)


@router.post("/deny")
async def deny_request(page_context: PageContextDependency, approval_id: str) -> Response:
    session = await page_context.require_session()
    approval = await get_owned_approval(page_context, session, approval_id)
    if not await service.deny_request(page_context.broker, approval):
        approval = await get_owned_approval(page_context, session, approval_id)
        if approval.state != ApprovalState.DENIED:  # Denying is idempotent.
            raise _build_not_pending_error(approval)
    return page_context.redirect(f"/approvals/{approval.id}")


@router.post("/deny-and-stop")
async def deny_and_revoke_chain(page_context: PageContextDependency, approval_id: str) -> Response:
    approval = await get_owned_approval(page_context, await page_context.require_session(), approval_id)
    await service.deny_and_revoke_chain(page_context.broker, approval)
    return page_context.redirect(f"/approvals/{approval.id}")


@router.get("/receipt")
async def download_receipt(page_context: PageContextDependency, approval_id: str) -> Response:
    approval = await get_owned_approval(page_context, await page_context.require_session(), approval_id)
    if approval.receipt is None:
        raise PageError("no_receipt", "This request has no receipt, because no approval of it was used.", status=404)
    headers = {"Content-Disposition": f'attachment; filename="receipt-{approval.id}.jwt"'}
    return Response(approval.receipt, media_type="text/plain", headers=headers)


async def get_owned_approval(page_context: PageContext, session: UserSession, approval_id: str) -> Approval:
    """Raises the same 404 error for another user's approval as for a missing one."""
    approval: Approval | None = None
    if is_id(approval_id):
        approval = await page_context.store.read(requests.get_approval, approval_id)
    if approval is None or approval.principal != session.principal:
        description = (
            "You have no request at this address. If it is for another account, sign out and open the link again."
        )
        raise PageError("no_such_approval", description, status=404)
    request_context.set_log_context(approval.chain_id, approval.principal)
    return approval


async def _check_current_policy(page_context: PageContext, approval: Approval) -> None:
    try:
        await current_policy.check_approval(page_context.broker, approval)
    except OAuthError:
        # The original description names config keys, which are for the agent's author and the operator.
        description = "This agent is no longer allowed to make this request, so nothing was approved. You can deny it."
        raise PageError("not_allowed", description, status=409) from None


async def _render_approval_card(page_context: PageContext, approval: Approval) -> sse.Fragment:
    """Renders the details and the WebAuthn challenge from one row into one fragment, so that they cannot differ."""
    now = time.time()
    state = approval.compute_state(now)
    passkey_options = None
    type_context: dict[str, object] = {}
    if state == ApprovalState.PENDING:
        passkey_ids = await page_context.store.read(passkeys.list_passkey_ids, approval.principal)
        if passkey_ids:
            challenge = compute_challenge(approval.build_statement())
            passkey_options = webauthn_ceremonies.build_request_options(page_context.config, challenge, passkey_ids)
        handler = create_handler(approval.requested_details)
        type_context = await handler.get_page_context(page_context.broker, approval, now=now)
    is_chain_revoked = False
    if state not in OPEN:
        is_chain_revoked = bool(await page_context.store.read(revocations.find_revoked_ids, [approval.chain_id]))
    html = page_context.render(
        "approval_card",
        approval=approval,
        state=state,
        passkey_options=passkey_options,
        is_chain_revoked=is_chain_revoked,
        **type_context,
    )
    summary = f"This request is {state}"
    expires_at = approval.expires_at if state in OPEN else None
    if isinstance(other_payments := type_context.get("other_payments"), OtherPayments):
        paid_count, open_count = other_payments.redeemed.total_count, other_payments.open.total_count
        if paid_count or open_count:
            summary += f". Other payments in this job: {paid_count} paid, {open_count} open"
        if other_payments.next_expiry is not None:
            expires_at = min(approval.expires_at, other_payments.next_expiry)
    return sse.Fragment(
        version=f"{state} {compute_digest(repr(type_context))} {approval.nonce}",
        html=html,
        summary=summary,
        expires_at=expires_at,
    )


def _build_not_pending_error(approval: Approval) -> OAuthError:
    description = f"This request is already {approval.compute_state(time.time())}, so your answer changed nothing."
    return PageError("not_pending", description, status=409)
