"""Revocation by a user or the operator. Unlike an agent's revocation, it also records a cutoff."""

from typing import NamedTuple

from sqlalchemy import Connection, delete, func, select
from sqlmodel import col

from hopseal_broker.rules.principals import build_agent_principal
from hopseal_broker.store.engine import change_events, rows
from hopseal_broker.store.models import Chain, Code, Cutoff, Device, Invite, Passkey, Revocation, UserSession
from hopseal_broker.store.oauth import revocations


class ResetCounts(NamedTuple):
    passkeys: int
    devices: int
    sessions: int
    chains: int


def revoke_chain(connection: Connection, chain: Chain, *, by: str, now: float) -> None:
    revocations.revoke(connection, chain.id, chain_id=chain.id, by=by, now=now)
    _record_cutoff(connection, principal=chain.principal, starter=chain.starter, now=now)
    change_events.publish_events(connection, [change_events.build_inbox_topic(chain.principal)], now=now)


def revoke_all_chains(connection: Connection, *, by: str, now: float) -> int:
    _record_cutoff(connection, now=now)
    return revocations.revoke_chains(connection, by=by, now=now)


def disable_user(connection: Connection, principal: str, *, by: str, now: float) -> int:
    _record_disabled_principal(connection, principal, by=by, now=now)
    return _revoke_user_authority(connection, principal, by=by, now=now)


def reset_user(connection: Connection, principal: str, *, by: str, now: float) -> ResetCounts:
    """Deletes the user's passkeys, devices and sessions, and revokes chains that a lost passkey may have allowed."""
    passkeys, devices, sessions = (
        connection.execute(delete(model).filter_by(principal=principal)).rowcount
        for model in (Passkey, Device, UserSession)
    )
    return ResetCounts(passkeys, devices, sessions, _revoke_user_authority(connection, principal, by=by, now=now))


def disable_agent(connection: Connection, agent_id: str, *, by: str, now: float) -> int:
    """Disables the agent, and returns the number of its chains and inbound hops that were revoked.

    Every token that an agent holds derives from a chain that it started or from a hop addressed to it.
    """
    _record_disabled_principal(connection, build_agent_principal(agent_id), by=by, now=now)
    _record_cutoff(connection, starter=agent_id, now=now)
    chain_count = revocations.revoke_chains(connection, col(Chain.starter) == agent_id, by=by, now=now)
    return chain_count + revocations.revoke_hops_to(connection, agent_id, by=by, now=now)


def enable_principal(connection: Connection, principal: str) -> bool:
    """Enables `principal`, and returns False if it was not disabled. Revoked chains stay revoked."""
    return bool(connection.execute(delete(Revocation).filter_by(target=principal, chain_id=None)).rowcount)


def _record_disabled_principal(connection: Connection, principal: str, *, by: str, now: float) -> None:
    rows.insert_row_if_new(connection, Revocation(target=principal, chain_id=None, revoked_by=by, revoked_at=int(now)))


def _revoke_user_authority(connection: Connection, principal: str, *, by: str, now: float) -> int:
    for model in (UserSession, Invite, Device):
        connection.execute(delete(model).filter_by(principal=principal))
    change_events.publish_events(connection, [change_events.build_inbox_topic(principal)], now=now)
    _record_cutoff(connection, principal=principal, now=now)
    return revocations.revoke_chains(connection, col(Chain.principal) == principal, by=by, now=now)


def _record_cutoff(connection: Connection, *, principal: str = "", starter: str = "", now: float) -> None:
    """Prevents new chains from provider tokens and codes issued until `now`. An empty argument matches all values."""
    filters = {name: value for name, value in (("principal", principal), ("starter", starter)) if value}
    # If a provider's clock is ahead, a token that was already used can have an issue time after `now`.
    latest_issued_at = connection.scalar(
        select(func.max(col(Chain.vouched_at))).filter_by(**filters).where(col(Chain.expires_at) > int(now))
    )
    rows.upsert_row(connection, Cutoff(principal=principal, starter=starter, at=max(int(now), latest_issued_at or 0)))
    connection.execute(delete(Code).filter_by(chain_id=None, **filters))
