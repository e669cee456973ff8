"""Revoking all authority in a rolled-back database, which lacks the later redemptions and revocations."""

from dataclasses import dataclass, field

from sqlalchemy import Connection, delete
from sqlmodel import col

from hopseal_broker.store.approvals import receipt_gaps
from hopseal_broker.store.engine import rows
from hopseal_broker.store.maintenance.replaced_database import ReplacedDatabase
from hopseal_broker.store.models import (
    ApprovalSecret,
    Code,
    Cutoff,
    Invite,
    Push,
    PushedRequest,
    ReplayRecord,
    Revocation,
    UserSession,
)
from hopseal_broker.store.oauth import bulk_revocation, replay_cache


@dataclass(frozen=True, slots=True)
class PreservedState:
    """Restrictions read from the replaced database. Applying them can only remove authority."""

    disabled_principals: list[Revocation] = field(default_factory=list)
    replay_keys: dict[str, int] = field(default_factory=dict)
    cutoffs: list[Cutoff] = field(default_factory=list)
    has_all_receipts: bool = False  # True if the receipts that were issued after the backup have been copied.


def read_preserved_state(replaced: ReplacedDatabase, *, has_all_receipts: bool) -> PreservedState:
    return PreservedState(
        disabled_principals=replaced.list_rows(Revocation, col(Revocation.chain_id).is_(None)),
        replay_keys={row.key: row.until for row in replaced.list_rows(ReplayRecord)},
        cutoffs=replaced.list_rows(Cutoff),
        has_all_receipts=has_all_receipts,
    )


def revoke_all_authority(connection: Connection, preserved_state: PreservedState, *, by: str, now: float) -> int:
    """Revokes every chain, deletes single-use credentials and sessions, and returns the number of revoked chains."""
    if not preserved_state.has_all_receipts:
        receipt_gaps.record_gaps(connection, now=now)
    revoked_chain_count = bulk_revocation.revoke_all_chains(connection, by=by, now=now)
    for model in (UserSession, Invite, Code, PushedRequest, Push, ApprovalSecret):
        connection.execute(delete(model))
    for revocation in preserved_state.disabled_principals:
        rows.insert_row_if_new(connection, revocation)
    for cutoff in preserved_state.cutoffs:
        same_key = col(Cutoff.principal) == cutoff.principal, col(Cutoff.starter) == cutoff.starter
        if rows.find_row(connection, Cutoff, *same_key, col(Cutoff.at) >= cutoff.at) is None:
            rows.upsert_row(connection, cutoff)
    replay_cache.consume_keys(connection, preserved_state.replay_keys)
    return revoked_chain_count
