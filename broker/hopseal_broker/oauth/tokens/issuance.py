"""Issues hops, and builds the token responses that carry them."""

import logging

from hopseal.wire.authorization_details import Budget
from hopseal.wire.tokens import Hop
from hopseal_broker.oauth.parameters import read_requested_scopes, read_target
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.oauth.tokens import chain_tokens
from hopseal_broker.observability import metrics, request_context
from hopseal_broker.rules import downscoping
from hopseal_broker.rules.downscoping import Token

log = logging.getLogger(__name__)


async def issue_hop(request: AgentRequest, source: Token) -> ResponseBody:
    target = read_target(request)
    scopes = read_requested_scopes(request)
    hop = downscoping.build_next_hop(request.broker.config, source, target=target, scopes=scopes, now=request.now)
    await request.record_token(hop, source=source)
    return _build_hop_response(request, hop)


def build_chain_start(request: AgentRequest, principal: str) -> tuple[Token, Token]:
    """Returns the root lease and the first hop for the request's target and scope, without recording them."""
    target = read_target(request)
    scopes = read_requested_scopes(request)
    return downscoping.build_initial_tokens(
        request.broker.config,
        starter=request.agent_id,
        principal=principal,
        target=target,
        scopes=scopes,
        now=request.now,
    )


def build_start_response(request: AgentRequest, lease: Token, hop: Token, budget: Budget | None) -> ResponseBody:
    request_context.set_log_context(lease.chain_id, lease.principal)
    log.info("Started a chain.")
    response = _build_hop_response(request, hop)
    response["refresh_token"] = chain_tokens.sign_lease(request, lease)
    if budget:
        response["authorization_details"] = [budget.to_wire()]  # RFC 9396 §7
    return response


def _build_hop_response(request: AgentRequest, hop: Token) -> ResponseBody:
    callee_id = hop.path[-1]
    claims = chain_tokens.build_hop_claims(request, hop)
    metrics.HOPS.inc()
    log.debug("Issued a hop to %s.", callee_id)
    response = {
        "access_token": request.broker.keys.sign(Hop.typ, claims),
        "token_type": "DPoP" if "cnf" in claims else "Bearer",
        "expires_in": hop.expires_at - hop.issued_at,
        "scope": claims["scope"],
    }
    card_pin = request.broker.pins.digests.get(callee_id)
    if card_pin:
        response["card_pin"] = card_pin
    return response
