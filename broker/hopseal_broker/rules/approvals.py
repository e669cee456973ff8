"""Approval states, expiry, and the challenge that the passkey signs."""

import hashlib
import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

import rfc8785

from hopseal.wire.jose import compute_digest
from hopseal_broker.rules.downscoping import Token
from hopseal_broker.rules.policy import Policy

SIGNED_MEMBERS = ("nonce", "approval_id", "sub", "txn", "path", "details")


class ApprovalState(StrEnum):
    PENDING = "pending"
    APPROVED = "approved"
    REDEEMED = "redeemed"
    DENIED = "denied"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


OPEN = (ApprovalState.PENDING, ApprovalState.APPROVED)
# For each target state, the states that may transition to it.
REACHED_FROM = {
    # Reopening: an account must be reconnected, or its token has a wider scope than the page showed.
    ApprovalState.PENDING: (ApprovalState.APPROVED,),
    ApprovalState.APPROVED: (ApprovalState.PENDING,),
    ApprovalState.DENIED: (ApprovalState.PENDING,),
    ApprovalState.REDEEMED: (ApprovalState.APPROVED,),
    ApprovalState.CANCELLED: OPEN,
}


def compute_state(stored_state: str, *, expires_at: int, now: float) -> ApprovalState:
    if stored_state in OPEN and now >= expires_at:
        return ApprovalState.EXPIRED
    return ApprovalState(stored_state)


def compute_expiry(policy: Policy, source: Token, *, requested_seconds: int | None, now: float) -> int:
    seconds = min(requested_seconds or policy.approval_seconds, policy.approval_seconds)
    return min(int(now) + seconds, source.chain_expires_at)


def build_nonce(seed: str, binding_message: str | None, wider_scope: str | None = None) -> str:
    """Appends digests of `binding_message` and `wider_scope`, which the page shows, so that the passkey signs them.

    `seed` is a random string, or an earlier nonce whose random part is reused.
    """
    nonce = re.split("[.~]", seed)[0]
    if binding_message is not None:
        nonce += f".{compute_digest(binding_message)}"
    if wider_scope is not None:
        nonce += f"~{compute_digest(wider_scope)}"
    return nonce


def compute_challenge(statement: Mapping[str, Any]) -> bytes:
    """Returns the WebAuthn challenge. A receipt repeats SIGNED_MEMBERS, so that a verifier can recompute it."""
    return hashlib.sha256(rfc8785.dumps({name: statement[name] for name in SIGNED_MEMBERS})).digest()
