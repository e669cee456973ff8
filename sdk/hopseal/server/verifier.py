"""Verifies a request's hop and DPoP proof without a request to the broker (RFC 9449 §7)."""

import time
from collections.abc import Sequence

from hopseal.client.agent import Agent
from hopseal.client.token_source import TokenSource
from hopseal.server.state_store import StateStore
from hopseal.wire.dpop import Proof, verify_proof
from hopseal.wire.jose import CLOCK_LEAD, Claims, InvalidToken
from hopseal.wire.tokens import Hop


class RequestRejected(Exception):
    """An error response to a request: an HTTP `status`, an OAuth error `code`, and optionally a DPoP `nonce`."""

    def __init__(self, status: int, code: str | None, description: str, *, nonce: str | None = None) -> None:
        super().__init__(description)
        self.status = status
        self.code = code
        self.nonce = nonce
        self.chain_id: str | None = None


class Verifier:
    def __init__(self, agent: Agent, state_store: StateStore) -> None:
        self._agent = agent
        self._state_store = state_store

    async def verify(self, method: str, url: str, authorizations: Sequence[str], proofs: Sequence[str]) -> TokenSource:
        """Verify a request from all the values of its Authorization and DPoP headers, and consume its proof.

        Raises RequestRejected, or BrokerUnavailable if the broker's keys cannot be fetched.
        """
        token = _parse_authorization(authorizations)
        await self._agent._broker.feed.start()
        claims: Claims = {}
        try:
            try:
                claims = await self._agent._broker.verify(token, Hop.typ)
                hop = Hop.from_claims(claims, audience=self._agent.url, now=time.time())
            except InvalidToken as error:
                raise RequestRejected(401, "invalid_token", str(error)) from None
            proof = _verify_bound_proof(hop, token, proofs, method=method, url=url)
            self._require_unrevoked(hop)  # First, so that a revoked hop gets no nonce challenge.
            await self._consume_proof(proof, hop)
            self._require_unrevoked(hop)  # Again, because consuming the proof may have waited for a database.
        except RequestRejected as rejection:
            rejection.chain_id = claims.get("txn")
            raise
        return TokenSource(self._agent, hop, token)

    def _require_unrevoked(self, hop: Hop) -> None:
        if self._agent._broker.feed.is_revoked(hop.id):
            raise RequestRejected(401, "invalid_token", "The token has been revoked.")

    async def _consume_proof(self, proof: Proof, hop: Hop) -> None:
        # If the state was lost, as with a replaced container, an earlier process may have accepted this proof, even
        # one with a future `iat`. The key's holder can sign a new proof with the nonce.
        store = self._state_store
        predates_state = proof.issued_at < store.created_at or (
            hop.issued_at < store.created_at and proof.issued_at <= store.created_at + CLOCK_LEAD
        )
        if predates_state and proof.nonce != store.nonce:
            description = "The proof may be from before this agent's state was created. Send a new one with the nonce."
            raise RequestRejected(401, "use_dpop_nonce", description, nonce=store.nonce)
        if not await store.claim("proof", proof.replay_key, "", proof.replay_expires_at + CLOCK_LEAD):
            raise RequestRejected(
                401, "invalid_dpop_proof", "The proof has been used before. Sign one for each request."
            )


def _verify_bound_proof(hop: Hop, token: str, proofs: Sequence[str], *, method: str, url: str) -> Proof:
    if len(proofs) != 1:
        raise RequestRejected(401, "invalid_dpop_proof", "Send exactly one DPoP header.")
    try:
        proof = verify_proof(proofs[0], method=method, url=url, now=time.time(), token=token)
    except InvalidToken as error:
        raise RequestRejected(401, "invalid_dpop_proof", error.describe("proof")) from None
    if proof.thumbprint != hop.thumbprint:
        raise RequestRejected(401, "invalid_token", "The token is bound to another key than the proof's.")
    return proof


def _parse_authorization(authorizations: Sequence[str]) -> str:
    if len(authorizations) > 1:
        raise RequestRejected(400, "invalid_request", "Send one Authorization header.")
    scheme, _, token = "".join(authorizations).partition(" ")
    if scheme.lower() == "bearer":  # RFC 9449 §7.2
        raise RequestRejected(401, "invalid_token", "Tokens are bound to a key. Use the DPoP scheme, with a proof.")
    if scheme.lower() != "dpop":  # RFC 6750 §3.1: no error code when there are no credentials.
        raise RequestRejected(401, None, "Send a Hopseal token as 'Authorization: DPoP <token>', with a DPoP proof.")
    if not token.strip():
        raise RequestRejected(400, "invalid_request", "The Authorization header has no token.")
    return token.strip()
