"""The JWT formats of hops and leases, which have the same claims and differ in `typ`, `aud` and `cnf`."""

from typing import Any

from hopseal.wire.tokens import Hop
from hopseal_broker.oauth.request import AgentRequest
from hopseal_broker.rules.downscoping import Token

LEASE_TYP = "lease+jwt"


def build_hop_claims(request: AgentRequest, hop: Token) -> dict[str, Any]:
    callee = request.broker.config.agents[hop.path[-1]]
    thumbprint = None if callee.accepts == "bearer" else request.thumbprint
    return _build_claims(hop, audience=callee.url or "", actors=hop.path[:-1], thumbprint=thumbprint)


def sign_lease(request: AgentRequest, lease: Token) -> str:
    # RFC 9449 §5: a confidential client's refresh token is bound to its authentication, not to its DPoP key.
    claims = _build_claims(lease, audience=request.broker.config.issuer, actors=lease.path, thumbprint=None)
    return request.broker.keys.sign(LEASE_TYP, claims)


def _build_claims(token: Token, *, audience: str, actors: tuple[str, ...], thumbprint: str | None) -> dict[str, Any]:
    return Hop(
        id=token.id,
        principal=token.principal,
        audience=audience,
        actors=actors,
        chain_id=token.chain_id,
        chain_expires_at=token.chain_expires_at,
        scopes=token.scopes,
        thumbprint=thumbprint,
        issued_at=token.issued_at,
        expires_at=token.expires_at,
    ).to_claims()
