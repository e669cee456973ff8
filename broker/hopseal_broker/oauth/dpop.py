"""Verifies DPoP proofs (RFC 9449 §4.3) and issues nonces (§8).

A nonce is derived from the broker's secret and the time, so every replica can verify it without shared state.
"""

from starlette.requests import Request

from hopseal.wire.dpop import verify_proof
from hopseal.wire.jose import InvalidToken
from hopseal_broker.broker import Broker
from hopseal_broker.errors import InvalidDpopProof, UseDpopNonce
from hopseal_broker.keys.encryption import Vault
from hopseal_broker.store.oauth.tokens import SingleUseCredential

NONCE_PERIOD_SECONDS = 120
# The previous period's nonce is accepted, and so is the next, which a replica with a fast clock may have issued.
_ACCEPTED_PERIOD_OFFSETS = (0, -1, 1)


def verify_request_proof(broker: Broker, http: Request, *, url: str, now: float) -> tuple[str, SingleUseCredential]:
    """Returns the thumbprint of the proof's key, and the proof as a credential that the caller must consume."""
    header_values = http.headers.getlist("DPoP")
    if len(header_values) != 1:
        raise InvalidDpopProof("Send exactly one DPoP header. Every token is bound to a key.")
    try:
        proof = verify_proof(header_values[0], method="POST", url=url, now=now)
    except InvalidToken as error:
        raise InvalidDpopProof(error.describe("DPoP proof")) from None
    if broker.config.dpop_nonces and not _is_fresh_nonce(broker.vault, proof.nonce, now=now):
        raise UseDpopNonce("Send a new proof, with the nonce from the DPoP-Nonce header.")
    credential = SingleUseCredential(proof.replay_key, proof.replay_expires_at, InvalidDpopProof, "DPoP proof")
    return proof.thumbprint, credential


def compute_current_nonce(vault: Vault, *, now: float) -> str:
    return vault.compute_tag("DPoP nonce", str(int(now // NONCE_PERIOD_SECONDS)))


def _is_fresh_nonce(vault: Vault, nonce: str | None, *, now: float) -> bool:
    return any(
        nonce == compute_current_nonce(vault, now=now + offset * NONCE_PERIOD_SECONDS)
        for offset in _ACCEPTED_PERIOD_OFFSETS
    )
