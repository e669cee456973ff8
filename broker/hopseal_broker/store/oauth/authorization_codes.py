"""Authorization codes."""

from sqlalchemy import Connection, select, update
from sqlmodel import col

from hopseal.wire.jose import compute_digest
from hopseal_broker.rules.authorization_request import CODE_SECONDS, AuthorizationRequest
from hopseal_broker.rules.downscoping import Token
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Code, UserSession
from hopseal_broker.store.oauth import chains, revocations


def build_code_row(
    code: str,
    request: AuthorizationRequest,
    *,
    encrypted_code: str,
    request_digest: str,
    session: UserSession,
    now: float,
) -> Code:
    """Builds the row for `code`. `request` has the scopes and the budget that the user allowed."""
    return Code(
        digest=compute_digest(code),
        principal=session.principal,
        starter=request.starter,
        redirect_uri=request.redirect_uri,
        code_challenge=request.code_challenge,
        target=request.target,
        scope=" ".join(sorted(request.scopes)),
        budget=request.budget.to_wire() if request.budget else None,
        wants_id_token=request.wants_id_token,
        nonce=request.nonce,
        thumbprint=request.thumbprint,
        signed_in_at=session.authenticated_at or session.created_at,
        expires_at=int(now) + CODE_SECONDS,
        keep_until=int(now) + CODE_SECONDS,
        request_digest=request_digest,
        session_digest=session.digest,
        encrypted_code=encrypted_code,
    )


def is_same_consent(first: Code, second: Code) -> bool:
    """True if one session allowed both, with the same scopes and budget."""
    return (first.session_digest, first.scope, first.budget) == (second.session_digest, second.scope, second.budget)


def get_code(connection: Connection, code: str) -> Code | None:
    return rows.find_row(connection, Code, col(Code.digest) == compute_digest(code))


def consume_code(connection: Connection, code: Code, lease: Token, hop: Token, *, now: float) -> bool:
    """Starts the code's chain and returns True. If `code` was already used, revokes its chain (RFC 6749 §4.1.2)."""
    matches_code = col(Code.digest) == code.digest
    update_unused = update(Code).where(matches_code, col(Code.chain_id).is_(None)).values(encrypted_code=None)
    if connection.execute(update_unused.values(chain_id=lease.chain_id, keep_until=lease.chain_expires_at)).rowcount:
        chains.start_chain(connection, lease, hop, code.parsed_budget)
        return True
    if chain_id := connection.scalar(select(col(Code.chain_id)).where(matches_code)):
        revocations.revoke(connection, chain_id, chain_id=chain_id, by="code reuse", now=now)
    return False
