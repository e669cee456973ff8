"""The `token` parameter of the revocation and receipts endpoints: a token issued to the client, expired or not."""

from dataclasses import dataclass

from sqlalchemy import Connection

from hopseal.wire import jose
from hopseal.wire.jose import Claims, InvalidToken, PublicKey, UnknownKey
from hopseal.wire.tokens import Hop, get_actors
from hopseal_broker.errors import UnauthorizedClient
from hopseal_broker.oauth.request import AgentRequest
from hopseal_broker.oauth.subject_tokens import local
from hopseal_broker.oauth.tokens import chain_tokens
from hopseal_broker.oauth.tokens.approval_token import APPROVAL_TYP
from hopseal_broker.observability import request_context
from hopseal_broker.rules.principals import build_agent_principal
from hopseal_broker.store.approvals import receipts, requests
from hopseal_broker.store.approvals.receipts import ReceiptPage
from hopseal_broker.store.oauth import revocations

_TOKEN_TYPES = (Hop.typ, chain_tokens.LEASE_TYP, APPROVAL_TYP)


@dataclass(frozen=True, slots=True)
class ApprovalHandle:
    """An `auth_req_id` or an approval token."""

    approval_id: str

    def revoke(self, connection: Connection, *, now: float) -> None:
        requests.cancel(connection, self.approval_id, now=now)

    def list_receipts(self, connection: Connection, *, after: int) -> ReceiptPage | None:
        return receipts.list_for_approval(connection, self.approval_id, after=after)


@dataclass(frozen=True, slots=True)
class ChainToken:
    """A hop or a lease."""

    token_id: str
    chain_id: str
    client_id: str
    is_chain_root: bool  # The originating client's lease, from which every other token of the chain derives.

    def revoke(self, connection: Connection, *, now: float) -> None:
        target = self.chain_id if self.is_chain_root else self.token_id
        revocations.revoke(
            connection, target, chain_id=self.chain_id, by=build_agent_principal(self.client_id), now=now
        )

    def list_receipts(self, connection: Connection, *, after: int) -> ReceiptPage | None:
        return receipts.list_below_token(connection, self.token_id, after=after)


type IssuedToken = ApprovalHandle | ChainToken


async def resolve_token(request: AgentRequest, token: str) -> IssuedToken:
    """Raises InvalidToken unless the broker issued `token`, and UnauthorizedClient for another agent's JWT."""
    if "." not in token:
        approval = await request.broker.store.read(
            requests.find_by_auth_request, jose.compute_digest(token), asker=request.agent_id
        )
        if approval is None:
            raise InvalidToken("is not an auth_req_id on record for this agent")
        return ApprovalHandle(approval.approval_id)
    claims = _verify_token(request, token)
    if claims["client_id"] != request.agent_id:
        raise UnauthorizedClient("Only the agent that a token was issued to can use it at this endpoint.")
    if "approval_id" in claims:
        return ApprovalHandle(claims["approval_id"])
    is_chain_root = local.get_token_kind(token) == "lease" and len(get_actors(claims)) == 1
    return ChainToken(claims["jti"], claims["txn"], request.agent_id, is_chain_root)


def _verify_token(request: AgentRequest, token: str) -> Claims:
    """Also accepts a retired key, which is safe here because neither endpoint grants authority."""
    keys = request.broker.keys
    try:
        claims = keys.verify(token, *_TOKEN_TYPES)
        request_context.set_log_context_from_claims(claims)
        return claims
    except UnknownKey:
        key_id = jose.parse_unverified_header(token).get("kid")
        retired_jwk = next((jwk for jwk in keys.get_receipt_jwks()["keys"] if jwk["kid"] == key_id), None)
        if retired_jwk is None:
            raise
    claims = PublicKey(retired_jwk).verify(token)
    if claims.get("iss") != request.broker.config.issuer:
        raise InvalidToken("is from another issuer")
    return claims
