"""Verifies a hop or lease that this broker issued, as the source of a request."""

from typing import Literal

from hopseal.wire import jose
from hopseal.wire.jose import InvalidToken
from hopseal.wire.tokens import Hop, get_actors
from hopseal_broker.approvals import current_policy
from hopseal_broker.errors import InvalidRequest, OAuthError
from hopseal_broker.oauth.request import AgentRequest
from hopseal_broker.oauth.tokens.chain_tokens import LEASE_TYP
from hopseal_broker.observability import request_context
from hopseal_broker.rules.downscoping import Token


def get_token_kind(token: str) -> Literal["hop", "lease"]:
    return "lease" if jose.parse_unverified_header(token).get("typ") == LEASE_TYP else "hop"


def read_source(
    request: AgentRequest,
    token: str,
    kind: Literal["hop", "lease"],
    *,
    allow_expired: bool = False,
    error_class: type[OAuthError] = InvalidRequest,
) -> Token:
    """Verifies a hop addressed to the caller, or the caller's lease, and downscopes it to the current config.

    Raises `InvalidToken` if `token` is invalid, and `error_class` if the config no longer allows its path.
    Revocation is checked later, by the store.
    """
    claims = request.broker.keys.verify(token, Hop.typ if kind == "hop" else LEASE_TYP)
    request_context.set_log_context_from_claims(claims)
    path = get_actors(claims)
    if kind == "hop":
        if claims["aud"] != request.broker.config.agents[request.agent_id].url:
            raise InvalidToken("is addressed to another agent, and only its audience can use it")
        if "cnf" not in claims:
            raise InvalidToken("is a Bearer hop, which cannot be exchanged, leased or used to request an approval")
        path = (*path, request.agent_id)
    elif claims["client_id"] != request.agent_id:
        raise InvalidToken("is another agent's lease")
    expires_at = claims["exp"] if allow_expired else jose.require_current(claims, now=request.now)
    source = Token(
        kind=kind,
        id=claims["jti"],
        chain_id=claims["txn"],
        principal=claims["sub"],
        path=path,
        scopes=frozenset(claims["scope"].split()),
        issued_at=claims["iat"],
        expires_at=expires_at,
        chain_expires_at=claims["txn_exp"],
    )
    return current_policy.downscope_token(request.broker.config, source, error_class=error_class)
