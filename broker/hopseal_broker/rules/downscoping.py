"""Builds hops and leases. A derived token never has a scope that its source lacks, and never outlives its chain."""

from dataclasses import dataclass, replace
from typing import Literal

from hopseal_broker.errors import InvalidRequest, InvalidScope, InvalidTarget, sanitize_for_message
from hopseal_broker.rules.ids import generate_id
from hopseal_broker.rules.policy import Policy

MAX_PATH = 8
LEASE_SECONDS = 3600

Scopes = frozenset[str]


@dataclass(frozen=True, slots=True)
class Token:
    """The authority in a hop or a lease. Only the last agent of its path can use it as a source."""

    kind: Literal["hop", "lease"]
    id: str
    chain_id: str
    principal: str
    path: tuple[str, ...]
    scopes: Scopes
    issued_at: int
    expires_at: int
    chain_expires_at: int


def parse_requested_scopes(scope: str | None) -> Scopes | None:
    """Returns None if `scope` names no scope. `openid` is dropped, since it only requests an ID token."""
    scopes = frozenset((scope or "").split()) - {"openid"}
    return scopes or None


def is_id_token_requested(scope: str | None) -> bool:
    return "openid" in (scope or "").split()


def compute_chain_scopes(policy: Policy, starter: str, requested: Scopes | None) -> Scopes:
    max_scopes = policy.agents[starter].max_scopes
    if requested is None:
        return max_scopes
    excess_scopes = requested - max_scopes
    if excess_scopes:
        raise InvalidScope(f"No edge in agents.{starter}.may_call carries {_format_scopes(excess_scopes)}.")
    return requested


def build_initial_tokens(
    policy: Policy, *, starter: str, principal: str, target: str | None, scopes: Scopes | None, now: float
) -> tuple[Token, Token]:
    """Returns the chain's root lease, which the originating client `starter` holds, and its first hop."""
    expires_at = int(now) + policy.get_chain_seconds(starter)
    root_lease = Token(
        kind="lease",
        id=generate_id(now),
        chain_id=generate_id(now),
        principal=principal,
        path=(starter,),
        scopes=compute_chain_scopes(policy, starter, scopes),
        issued_at=int(now),
        expires_at=expires_at,
        chain_expires_at=expires_at,
    )
    return root_lease, build_next_hop(policy, root_lease, target=target, scopes=None, now=now)


def get_edge_scopes(policy: Policy, caller: str, target: str) -> Scopes:
    scopes = policy.agents[caller].may_call.get(target)
    if scopes is None:
        raise InvalidTarget(
            f"{caller} may not call {sanitize_for_message(target)}. The edge belongs in agents.{caller}.may_call.",
        )
    return scopes


def require_target(target: str | None) -> str:
    if target is None:
        raise InvalidTarget("Name the callee, by its URL in resource or by its ID in audience.")
    return target


def build_next_hop(policy: Policy, source: Token, *, target: str | None, scopes: Scopes | None, now: float) -> Token:
    caller = source.path[-1]
    target = require_target(target)
    edge_scopes = get_edge_scopes(policy, caller, target)
    if target in source.path:
        raise InvalidTarget(f"{target} is already in this path. No agent appears twice.")
    if len(source.path) >= MAX_PATH:
        raise InvalidRequest(f"A path has at most {MAX_PATH} agents, and this one is full.")
    if scopes is None:
        scopes = source.scopes & edge_scopes
        if edge_scopes and not scopes:
            raise InvalidScope(f"The source carries none of the scopes in agents.{caller}.may_call.{target}.")
    elif not scopes <= source.scopes:
        raise InvalidScope(f"The source does not carry {_format_scopes(scopes - source.scopes)}. Scope only shrinks.")
    elif not scopes <= edge_scopes:
        raise InvalidScope(
            f"The edge agents.{caller}.may_call.{target} does not carry {_format_scopes(scopes - edge_scopes)}."
        )
    return Token(
        kind="hop",
        id=generate_id(now, after=source.id),
        chain_id=source.chain_id,
        principal=source.principal,
        path=(*source.path, target),
        scopes=scopes,
        issued_at=int(now),
        expires_at=min(int(now) + policy.hop_seconds, source.expires_at),
        chain_expires_at=source.chain_expires_at,
    )


def build_lease(source: Token, *, scopes: Scopes | None, horizon: int, now: float) -> Token:
    """Derives a lease that expires by `horizon`, the expiry of the nearest lease above `source`."""
    require_unchanged_scopes(source, scopes)
    expires_at = min(int(now) + LEASE_SECONDS, horizon)
    return replace(
        source, kind="lease", id=generate_id(now, after=source.id), issued_at=int(now), expires_at=expires_at
    )


def require_unchanged_scopes(source: Token, scopes: Scopes | None) -> None:
    if scopes not in (None, source.scopes):
        raise InvalidScope("A lease keeps its source's scope. Narrow the scope when you use the lease.")


def compute_renewed_expiry(lease: Token, *, last_approval_end: int | None, now: float) -> int:
    """Returns the new expiry of `lease`.

    `last_approval_end` is when the last approval below the lease's source hop closed or will expire.
    """
    if now >= lease.chain_expires_at:
        raise InvalidRequest("The lease cannot be renewed: its chain has ended.", reason="not_renewable")
    if last_approval_end is None or now >= last_approval_end + LEASE_SECONDS:
        description = (
            "The lease cannot be renewed: no approval below its source hop is open, "
            f"or was decided, redeemed or expired in the last {LEASE_SECONDS} s."
        )
        raise InvalidRequest(description, reason="not_renewable")
    renewed_from = min(int(now), last_approval_end)
    expires_at = min(renewed_from + LEASE_SECONDS, lease.chain_expires_at)
    return max(expires_at, lease.expires_at)


def _format_scopes(scopes: Scopes) -> str:
    return sanitize_for_message(" ".join(sorted(scopes)))
