"""A user's decision on an authorization request. A request has at most one usable code, and so at most one chain."""

from dataclasses import dataclass

from sqlalchemy import Connection, delete
from sqlmodel import col

from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Code, UserSession
from hopseal_broker.store.oauth import bulk_revocation, chains, pushed_requests, revocations
from hopseal_broker.store.users import sessions


@dataclass(frozen=True, slots=True)
class AllowedRequest:
    code: Code
    has_ended: bool  # True if the code's chain has expired or is revoked.


def find_allowed_request(connection: Connection, request_digest: str, *, now: float) -> AllowedRequest | None:
    """Returns None unless the request has a code that started a chain or is still usable."""
    code = _find_code(connection, request_digest)
    if code is None:
        return None
    if code.chain_id is None:
        return AllowedRequest(code, has_ended=False) if now < code.expires_at else None
    chain = chains.get_chain(connection, code.chain_id)
    is_live = chain is not None and now < chain.expires_at and not revocations.find_revoked_ids(connection, [chain.id])
    return AllowedRequest(code, has_ended=not is_live)


def allow_request(
    connection: Connection,
    request_digest: str,
    code: Code,
    *,
    request_uri: str | None,
    session: UserSession,
    now: float,
) -> Code:
    """Stores `code`, unless the request already has one. Returns the request's code."""
    sessions.require_active_session(connection, session)
    _delete_expired_code(connection, request_digest, now=now)
    if existing_code := _find_code(connection, request_digest):
        return existing_code
    if request_uri:
        pushed_requests.consume_request(connection, request_uri, session=session, allow_repeat=False)
    rows.insert_row(connection, code)  # The unique index on request_digest enforces single use.
    return code


def deny_request(
    connection: Connection, request_digest: str, *, request_uri: str | None, session: UserSession, now: float
) -> bool:
    """Returns False if the request is already allowed, in which case the app must not receive a denial."""
    _delete_expired_code(connection, request_digest, now=now)
    if _find_code(connection, request_digest):
        return False
    if request_uri:
        pushed_requests.consume_request(connection, request_uri, session=session, allow_repeat=True)
    return True


def revoke_consent(connection: Connection, request_digest: str, *, by: str, now: float) -> str | None:
    """Deletes the request's unused code, or revokes the chain that the code started and returns its ID."""
    connection.execute(delete(Code).filter_by(request_digest=request_digest, chain_id=None))
    code = _find_code(connection, request_digest)
    if code is None or code.chain_id is None:
        return None
    if chain := chains.get_chain(connection, code.chain_id):
        bulk_revocation.revoke_chain(connection, chain, by=by, now=now)
    return code.chain_id


def _find_code(connection: Connection, request_digest: str) -> Code | None:
    return rows.find_row(connection, Code, col(Code.request_digest) == request_digest)


def _delete_expired_code(connection: Connection, request_digest: str, *, now: float) -> None:
    """A token request in flight may have passed its expiry check. Without the row, it cannot start a chain."""
    delete_unused = delete(Code).filter_by(request_digest=request_digest, chain_id=None)
    connection.execute(delete_unused.where(col(Code.expires_at) <= int(now)))
