"""The CIBA grant (CIBA Core §10, §11), which waits for the user's decision and issues the approval token."""

import time
from dataclasses import replace

from hopseal.wire.jose import compute_digest
from hopseal_broker.approvals import current_policy
from hopseal_broker.errors import AccessDenied, AuthorizationPending, ExpiredToken, InvalidGrant
from hopseal_broker.oauth import long_polling
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.oauth.tokens.approval_token import build_approval_token_response
from hopseal_broker.oauth.tokens.id_token import sign_id_token
from hopseal_broker.observability import request_context
from hopseal_broker.rules.approvals import OPEN, ApprovalState
from hopseal_broker.store.approvals import requests
from hopseal_broker.store.approvals.requests import PolledApproval
from hopseal_broker.store.engine import change_events

_ERRORS_BY_STATE = {
    ApprovalState.PENDING: (AuthorizationPending, "The user has not answered yet."),
    ApprovalState.DENIED: (AccessDenied, "The user denied the request."),
    ApprovalState.EXPIRED: (ExpiredToken, "The approval has expired."),
    ApprovalState.CANCELLED: (InvalidGrant, "The approval was cancelled, or what it derives from was revoked."),
}


async def handle_grant(request: AgentRequest) -> ResponseBody:
    digest = compute_digest(request.form["auth_req_id"])
    await request.consume_credentials()
    polled = await request.broker.store.read(requests.find_by_auth_request, digest, asker=request.agent_id)
    if polled is None:
        raise InvalidGrant("The auth_req_id is unknown, or is another agent's.")
    request_context.set_log_context(polled.chain_id, polled.principal)
    if polled.compute_state(request.now) in OPEN:
        # On this error the agent cancels the approval, so that the user is not asked for one that cannot be redeemed.
        current_policy.check_path(request.broker.config, polled.principal, polled.path_ids, error_class=InvalidGrant)
    if polled.compute_state(request.now) == ApprovalState.PENDING:
        polled, now = await _wait_for_decision(request, digest, polled)
        request = replace(request, now=now)
    _require_approved(polled.compute_state(request.now))
    approval = await request.write(requests.consume_auth_request, digest)
    if approval is None:
        raise InvalidGrant("A token was already issued for this auth_req_id. Request again with the same request_key.")
    _require_approved(approval.compute_state(request.now))
    response = build_approval_token_response(request, approval)
    if polled.wants_id_token:
        response["id_token"] = sign_id_token(request, approval.principal, auth_time=approval.decided_at)
    return response


async def _wait_for_decision(
    request: AgentRequest, digest: str, pending: PolledApproval
) -> tuple[PolledApproval, float]:
    """Waits until the approval is decided or `Prefer: wait` times out. Returns the approval and the current time."""
    store = request.broker.store
    deadline = min(long_polling.compute_wait_deadline(request), pending.expires_at)
    if deadline <= request.now:
        return pending, request.now
    with long_polling.watch_topics(request, change_events.build_approval_topic(pending.approval_id)) as watch:
        while True:
            current = await store.read(requests.find_by_auth_request, digest, asker=request.agent_id) or pending
            now = time.time()
            if current.state != ApprovalState.PENDING or now >= deadline or store.watchers.is_draining:
                break
            await watch.wait(deadline - now)
    # An auth_req_id yields one token, which a disconnected client would never receive.
    if await request.http.is_disconnected():
        return pending, now
    return current, now


def _require_approved(state: ApprovalState) -> None:
    """Also accepts a redeemed approval, so that an agent that lost the redemption response can get its receipt."""
    if state in _ERRORS_BY_STATE:
        error_class, description = _ERRORS_BY_STATE[state]
        raise error_class(description, approval_state=state)
