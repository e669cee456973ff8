"""The redemption endpoint, which exchanges an approval token for a receipt."""

from hopseal.wire import jose
from hopseal.wire.jose import Claims, InvalidToken
from hopseal_broker.approvals import service
from hopseal_broker.errors import InvalidGrant
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.oauth.tokens.approval_token import APPROVAL_TYP
from hopseal_broker.observability import request_context
from hopseal_broker.rules.approvals import ApprovalState
from hopseal_broker.rules.authorization_details import read_details
from hopseal_broker.store.approvals import requests
from hopseal_broker.store.models import Approval


async def redeem_approval(request: AgentRequest) -> ResponseBody:
    idempotency_key = request.form["idempotency_key"]
    actual_details = read_details(request.form)
    approval, claims = await _verify_approval_token(request)
    result = await service.redeem_approval(
        request.broker,
        request,
        approval,
        actual_details,
        idempotency_key=idempotency_key,
        token_expires_at=claims["exp"],
        now=request.now,
    )
    response: ResponseBody = {"receipt": result.receipt}
    if result.secrets is not None:
        response["secrets"] = result.secrets
    return response


async def _verify_approval_token(request: AgentRequest) -> tuple[Approval, Claims]:
    try:
        claims = request.broker.keys.verify(request.form["token"], APPROVAL_TYP)
        request_context.set_log_context_from_claims(claims)
        approval = await request.broker.store.read(requests.get_approval, claims["approval_id"])
        if approval is None or approval.asker != request.agent_id:
            raise InvalidGrant("The approval token is not for an approval that this agent asked for.")
        if claims["cnf"]["jkt"] != request.thumbprint:
            raise InvalidGrant("The approval token is bound to another key than the DPoP proof's.")
        # A retry must get its receipt even after `exp`, because the payment may already have been made.
        if approval.state != ApprovalState.REDEEMED:
            jose.require_current(claims, now=request.now)
    except InvalidToken as error:
        raise InvalidGrant(error.describe("approval token")) from None
    return approval, claims
