"""The introspection endpoint (RFC 7662). A token is active only for its holder and for a hop's audience."""

from hopseal.wire import jose
from hopseal.wire.jose import Claims, InvalidToken
from hopseal.wire.tokens import Hop, get_actors
from hopseal_broker.approvals import current_policy
from hopseal_broker.config import Config
from hopseal_broker.errors import InvalidGrant, OAuthError
from hopseal_broker.oauth import paths
from hopseal_broker.oauth.declarations import EndpointDeclaration
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.oauth.tokens.approval_token import APPROVAL_TYP
from hopseal_broker.oauth.tokens.chain_tokens import LEASE_TYP
from hopseal_broker.observability import request_context
from hopseal_broker.rules.approvals import ApprovalState
from hopseal_broker.rules.parameters import Parameter, index_by_name
from hopseal_broker.store.approvals import requests
from hopseal_broker.store.oauth import tokens

_INACTIVE = {"active": False}  # RFC 7662 §2.2: the response must not disclose the reason.


async def introspect_token(request: AgentRequest) -> ResponseBody:
    broker = request.broker
    try:
        claims = broker.keys.verify(request.form["token"], Hop.typ, LEASE_TYP, APPROVAL_TYP)
        request_context.set_log_context_from_claims(claims)
        jose.require_current(claims, now=request.now)
    except InvalidToken:
        return _INACTIVE
    if claims["client_id"] != request.agent_id and claims["aud"] != broker.config.agents[request.agent_id].url:
        return _INACTIVE
    try:
        if "approval_id" in claims:
            approval = await broker.store.read(requests.get_approval, claims["approval_id"])
            if approval is None or approval.compute_state(request.now) != ApprovalState.APPROVED:
                return _INACTIVE
            await current_policy.check_approval(broker, approval)
        elif await broker.store.read(tokens.find_live_ancestry, claims["jti"]):
            claims = {**claims, "scope": _compute_current_scope(broker.config, claims)}
        else:
            return _INACTIVE
    except OAuthError:
        return _INACTIVE
    return {"active": True, **claims, "token_type": _get_token_type(broker.config, claims)}


def _get_token_type(config: Config, claims: Claims) -> str:
    if "cnf" in claims:
        return "DPoP"
    is_lease = claims["aud"] == config.issuer
    return "N_A" if is_lease else "Bearer"


def _compute_current_scope(config: Config, claims: Claims) -> str:
    """Raises `OAuthError` if the config no longer allows the token's path, or no longer has its audience."""
    path = get_actors(claims)
    if claims["aud"] != config.issuer:
        audience_id = config.resolve_target(resource=claims["aud"], audience=None)
        path = (*path, audience_id or "")
    scopes = frozenset(claims["scope"].split())
    allowed_scopes = current_policy.check_path(config, claims["sub"], path, scopes, error_class=InvalidGrant)
    return " ".join(sorted(allowed_scopes))


ENDPOINT = EndpointDeclaration(
    path=paths.INTROSPECTION,
    handler=introspect_token,
    summary="Check whether a token is active",
    description="RFC 7662. A token is active only for its holder and for a hop's audience. token_type_hint is ignored.",
    parameters=index_by_name(
        Parameter("token", "A hop, a lease or an approval token.", is_required=True, format="jwt")
    ),
)
