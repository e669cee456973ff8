"""Inserts and queries chains."""

from sqlalchemy import Connection, select, update
from sqlmodel import col

from hopseal.wire.authorization_details import Budget
from hopseal_broker.errors import InvalidRequest
from hopseal_broker.rules.downscoping import Token
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Chain, Cutoff
from hopseal_broker.store.oauth import tokens


def start_chain(
    connection: Connection, lease: Token, hop: Token, budget: Budget | None, *, vouched_at: int | None = None
) -> None:
    chain = Chain(
        id=lease.chain_id,
        principal=lease.principal,
        starter=lease.path[0],
        scope=" ".join(sorted(lease.scopes)),
        started_at=lease.issued_at,
        vouched_at=vouched_at,
        budget=budget.to_wire() if budget else None,
        expires_at=lease.chain_expires_at,
    )
    rows.insert_row(connection, chain)
    tokens.record_start(connection, lease, hop)


def start_from_provider(
    connection: Connection,
    lease: Token,
    hop: Token,
    budget: Budget | None,
    *,
    issued_at: int,
    latest_issued_at: int | None = None,
) -> None:
    """Starts a chain from a provider's token.

    `issued_at` and `latest_issued_at` bound the token's issue time. Later cutoffs cover the upper bound.

    Raises:
        InvalidRequest: A cutoff for the principal and the originating client is at or after `issued_at`.
    """
    start_chain(connection, lease, hop, budget, vouched_at=latest_issued_at or issued_at)
    cutoff_filters = (col(Cutoff.principal).in_([lease.principal, ""]), col(Cutoff.starter).in_([lease.path[0], ""]))
    if rows.find_row(connection, Cutoff, *cutoff_filters, col(Cutoff.at) >= issued_at):
        description = "The subject_token was issued before a chain was revoked. Sign the user in again."
        raise InvalidRequest(description, reason="revoked")


def mark_as_retained(connection: Connection, chain_id: str) -> None:
    connection.execute(update(Chain).filter_by(id=chain_id).values(is_kept=True))


def get_chain(connection: Connection, chain_id: str) -> Chain | None:
    return rows.find_row(connection, Chain, col(Chain.id) == chain_id)


def list_latest_chains(connection: Connection, *, principal: str | None, limit: int) -> list[Chain]:
    statement = select(rows.get_table(Chain)).order_by(col(Chain.id).desc()).limit(limit)
    if principal is not None:
        statement = statement.filter_by(principal=principal)
    return rows.fetch_rows(connection, Chain, statement)
