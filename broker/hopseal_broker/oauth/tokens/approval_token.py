"""The token that the CIBA grant issues and the redemption endpoint accepts."""

from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.rules.approvals import ApprovalState
from hopseal_broker.rules.ids import generate_id
from hopseal_broker.store.models import Approval

APPROVAL_TYP = "approval+jwt"


def build_approval_token_response(request: AgentRequest, approval: Approval) -> ResponseBody:
    config = request.broker.config
    now = int(request.now)
    expires_at = now + config.hop_seconds
    if approval.state != ApprovalState.REDEEMED:
        expires_at = min(expires_at, approval.expires_at)
    claims = {
        "sub": approval.principal,
        "aud": config.issuer,
        "client_id": approval.asker,
        "txn": approval.chain_id,
        "approval_id": approval.id,
        "authorization_details": [approval.details],
        "cnf": {"jkt": request.thumbprint},
        "jti": generate_id(request.now),
        "iat": now,
        "exp": expires_at,
    }
    return {
        "access_token": request.broker.keys.sign(APPROVAL_TYP, claims),
        "token_type": "DPoP",
        "expires_in": expires_at - now,
        "authorization_details": [approval.details],
    }
