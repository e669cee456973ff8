"""Records of hops and leases whose signing key was deleted by `hopseal key rotate --now`."""

from sqlalchemy import Connection, exists, func, select
from sqlmodel import col

from hopseal_broker.store.models import Chain, Revocation, SigningKey, TokenRecord


def find_client_id(connection: Connection, token_id: str, *, now: float) -> str | None:
    """Returns the agent that `token_id` was issued to, if it predates every stored key and its chain has ended."""
    oldest_key_start = select(func.min(col(SigningKey.signs_from))).scalar_subquery()
    has_chain_ended = (col(Chain.expires_at) <= int(now)) | exists().where(col(Revocation.target) == col(Chain.id))
    record = connection.execute(
        select(col(TokenRecord.kind), col(TokenRecord.path))
        .join_from(TokenRecord, Chain, col(Chain.id) == col(TokenRecord.chain_id))
        .where(col(TokenRecord.id) == token_id, col(TokenRecord.issued_at) <= oldest_key_start, has_chain_ended)
    ).first()
    if record is None:
        return None
    path: list[str] = record.path.split()
    return path[-2] if record.kind == "hop" else path[-1]  # A hop's path ends with its audience.
