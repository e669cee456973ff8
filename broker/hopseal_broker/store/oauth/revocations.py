"""Revocation. It inserts one row, and each use of a token checks its entire lineage, so descendants are revoked too."""

from collections.abc import Collection
from functools import cache

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Insert,
    Select,
    bindparam,
    exists,
    func,
    insert,
    literal,
    select,
)
from sqlmodel import col

from hopseal_broker.errors import AccessDenied
from hopseal_broker.rules import ids
from hopseal_broker.rules.approvals import ApprovalState
from hopseal_broker.store.approvals import transitions
from hopseal_broker.store.engine import batch_statements, rows
from hopseal_broker.store.models import Approval, Chain, ClockReading, Revocation, RevokedHop, TokenRecord
from hopseal_broker.store.oauth import revocation_feed

# Built once, like `_build_descendant_feed_insert`, because every delegated task ends with a revocation.
_CANCEL_DESCENDANT_APPROVALS = transitions.build_transition(
    ApprovalState.CANCELLED,
    col(Approval.chain_id) == bindparam("chain"),
    col(Approval.lineage).contains(bindparam("target")),
)


def revoke(connection: Connection, target: str, *, chain_id: str, by: str, now: float) -> None:
    """Revokes `target`, which is `chain_id` or the ID of one of its hops or leases, and all its descendants."""
    revocation = {"target": target, "chain_id": chain_id, "revoked_by": by, "revoked_at": int(now)}
    if batch_statements.insert_new_rows(connection, Revocation, [revocation]):
        transitions.apply_transition(connection, _CANCEL_DESCENDANT_APPROVALS, now=now, chain=chain_id, target=target)
        feed_insert = _build_descendant_feed_insert(connection.dialect.name)
        revocation_feed.publish_revocations(
            connection, feed_insert, now=now, chain=chain_id, since=ids.get_time_prefix(target), target=target
        )


@cache
def _build_descendant_feed_insert(dialect: str) -> Insert:
    chain_filters = col(TokenRecord.chain_id) == bindparam("chain"), col(TokenRecord.id) >= bindparam("since")
    return revocation_feed.build_feed_insert(
        dialect, *chain_filters, col(TokenRecord.lineage).contains(bindparam("target"))
    )


def revoke_chains(connection: Connection, *where: ColumnElement[bool], by: str, now: float) -> int:
    """Revokes the live chains that match `where`, and returns how many had not expired at `now`."""
    unrevoked_chains = _select_live_chains(connection, now).where(
        *where, ~exists().where(col(Revocation.target) == col(Chain.id))
    )
    revocation_rows = unrevoked_chains.add_columns(
        col(Chain.id).label("chain_id"), literal(by), literal(int(now), BigInteger)
    )
    transitions.transition_approvals(
        connection, ApprovalState.CANCELLED, col(Approval.chain_id).in_(unrevoked_chains), now=now
    )
    revocation_feed.publish_revocations(
        connection,
        revocation_feed.build_feed_insert(connection.dialect.name, col(TokenRecord.chain_id).in_(unrevoked_chains)),
        now=now,
    )
    insert_revocations = insert(Revocation).from_select(
        ["target", "chain_id", "revoked_by", "revoked_at"], revocation_rows
    )
    live_count = connection.scalar(
        select(func.count()).select_from(unrevoked_chains.where(col(Chain.expires_at) > int(now)).subquery())
    )
    connection.execute(insert_revocations)
    return live_count or 0


def revoke_hops_to(connection: Connection, audience: str, *, by: str, now: float) -> int:
    """Revokes the unrevoked hops to `audience` in live chains, and returns their count."""
    hops = connection.execute(
        select(col(TokenRecord.id), col(TokenRecord.chain_id)).where(
            col(TokenRecord.chain_id).in_(_select_live_chains(connection, now)),
            col(TokenRecord.audience) == audience,
            ~exists().where(col(RevokedHop.hop_id) == col(TokenRecord.id)),
        )
    ).all()
    revocation_rows = [
        {"target": hop.id, "chain_id": hop.chain_id, "revoked_by": by, "revoked_at": int(now)} for hop in hops
    ]
    if revocation_rows:
        connection.execute(rows.build_insert_ignoring_conflicts(connection.dialect.name, Revocation), revocation_rows)
    # No agent appears twice in a path, so the descendants of those hops are the rows with `audience` in their path.
    live_chains = _select_live_chains(connection, now)
    approval_filters = [col(Approval.chain_id).in_(live_chains), rows.has_word(col(Approval.path), audience)]
    transitions.transition_approvals(connection, ApprovalState.CANCELLED, *approval_filters, now=now)
    token_filters = col(TokenRecord.chain_id).in_(live_chains), rows.has_word(col(TokenRecord.path), audience)
    revocation_feed.publish_revocations(
        connection, revocation_feed.build_feed_insert(connection.dialect.name, *token_filters), now=now
    )
    return len(hops)


def _select_live_chains(connection: Connection, now: float) -> Select[str]:
    """Selects chains that may be live, allowing for a forward clock jump and for replicas whose clocks are behind."""
    trusted_time = connection.scalar(select(func.max(col(ClockReading.trusted_time))))
    return select(col(Chain.id)).where(col(Chain.expires_at) > int(min(now, trusted_time or now)) - 60)


def require_enabled(connection: Connection, principal: str) -> None:
    if find_revoked_ids(connection, [principal]):
        raise AccessDenied("This account is disabled. Ask whoever runs this service.", status=403)


def find_revoked_ids(connection: Connection, targets: Collection[str]) -> set[str]:
    """Returns the revoked subset of `targets`, which are chain IDs, token IDs or principals."""
    return {target for (target,) in batch_statements.look_up_rows(connection, Revocation, targets)}


def list_chain_revocations(connection: Connection, chain_id: str) -> list[Revocation]:
    return rows.fetch_rows(connection, Revocation, select(rows.get_table(Revocation)).filter_by(chain_id=chain_id))
