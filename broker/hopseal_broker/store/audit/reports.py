"""Reports for the operator, in the form that `--json` prints."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, func, select
from sqlmodel import col

from hopseal_broker.rules import key_rotation, principals
from hopseal_broker.rules.approvals import OPEN, ApprovalState, compute_state
from hopseal_broker.rules.policy import Policy
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Approval, Chain, Passkey, Revocation, TokenRecord, User
from hopseal_broker.store.oauth import chains, revocations, signing_keys

Report = dict[str, Any]


def list_latest_chains(connection: Connection, *, principal: str | None, limit: int, now: float) -> list[Report]:
    latest_chains = chains.list_latest_chains(connection, principal=principal, limit=limit)
    revoked_ids = revocations.find_revoked_ids(connection, [chain.id for chain in latest_chains])
    return [_describe_chain(chain, revoked=chain.id in revoked_ids, now=now) for chain in latest_chains]


def build_chain_report(connection: Connection, chain: Chain, *, now: float) -> Report:
    revocations_by_target = {row.target: row for row in revocations.list_chain_revocations(connection, chain.id)}
    # Approvals are read first, so that each one's source is among the tokens.
    approvals = _fetch_chain_rows(connection, Approval, chain.id)
    tokens = _fetch_chain_rows(connection, TokenRecord, chain.id)
    return {
        **_describe_chain(chain, revoked=chain.id in revocations_by_target, now=now),
        "tokens": [_describe_token(token, revocations_by_target, now=now) for token in tokens],
        "approvals": [_describe_approval(approval, now=now) for approval in approvals],
    }


def list_users(connection: Connection) -> list[Report]:
    disabled = list_disabled_principals(connection)
    passkey_counts = Counter(connection.scalars(select(col(Passkey.principal))))
    users = {user.principal: user for user in rows.fetch_rows(connection, User, select(rows.get_table(User)))}
    return [
        {
            "principal": principal,
            "state": "disabled" if principal in disabled else "enabled",
            "passkeys": passkey_counts[principal],
            "email": users[principal].email if principal in users else None,
        }
        for principal in sorted({*users, *filter(principals.is_user, disabled)})
    ]


def count_approvals_by_state(connection: Connection, *, now: float) -> dict[str, int]:
    state = col(Approval.state)
    overdue = (col(Approval.expires_at) <= int(now)).label("overdue")
    query = select(state, overdue, func.count()).group_by(state, "overdue")
    counts = dict.fromkeys(map(str, ApprovalState), 0)
    for stored_state, is_overdue, row_count in connection.execute(query):
        current_state = ApprovalState.EXPIRED if is_overdue and stored_state in OPEN else stored_state
        counts[current_state] += row_count
    return counts


def is_known_principal(connection: Connection, principal: str) -> bool:
    return any(rows.find_row(connection, model, col(model.principal) == principal) for model in (User, Chain))


def list_agents(policy: Policy, disabled: set[str]) -> list[Report]:
    return [
        {
            "id": name,
            "state": "disabled" if principals.build_agent_principal(name) in disabled else "enabled",
            "url": agent.url,
        }
        for name, agent in policy.agents.items()
    ]


def list_signing_keys(connection: Connection, *, now: float) -> list[Report]:
    keys = signing_keys.list_signing_keys(connection)
    states = key_rotation.compute_key_states([key.signs_from for key in keys], now=now) if keys else []
    return [
        {"kid": key.kid, "state": state, "signs_from": int(key.signs_from)}
        for key, state in zip(keys, states, strict=True)
    ]


def _fetch_chain_rows(connection: Connection, model: type[Approval | TokenRecord], chain_id: str) -> Sequence[Row[Any]]:
    """Returns plain rows, because constructing a model takes ten times as long as reading its row."""
    return connection.execute(select(rows.get_table(model)).filter_by(chain_id=chain_id).order_by(col(model.id))).all()


def list_disabled_principals(connection: Connection) -> set[str]:
    return set(connection.scalars(select(col(Revocation.target)).filter_by(chain_id=None)))


def _describe_state(*, revoked: bool, expires_at: int, now: float) -> str:
    if revoked:
        return "revoked"
    return "expired" if now >= expires_at else "live"


def _describe_chain(chain: Chain, *, revoked: bool, now: float) -> Report:
    return {
        "id": chain.id,
        "principal": chain.principal,
        "starter": chain.starter,
        "scope": chain.scope,
        "budget": chain.budget,
        "state": _describe_state(revoked=revoked, expires_at=chain.expires_at, now=now),
        "started_at": chain.started_at,
        "expires_at": chain.expires_at,
    }


def _describe_token(token: Row[Any], revocations_by_target: dict[str, Revocation], *, now: float) -> Report:
    lineage = token.lineage.split()
    revoked_ids = [token_id for token_id in lineage if token_id in revocations_by_target]
    revocation = revocations_by_target[revoked_ids[-1]] if revoked_ids else None
    return {
        "id": token.id,
        "kind": token.kind,
        "source": lineage[-2],
        "path": token.path.split(),
        "scope": token.scope,
        "state": _describe_state(revoked=revocation is not None, expires_at=token.expires_at, now=now),
        "revoked_by": revocation.revoked_by if revocation else None,
        "issued_at": token.issued_at,
        "expires_at": token.expires_at,
    }


def _describe_approval(approval: Row[Any], *, now: float) -> Report:
    return {
        "id": approval.id,
        "source": approval.lineage.split()[-1],
        "asker": approval.asker,
        "path": approval.path.split(),
        "details": approval.details,
        "state": compute_state(approval.state, expires_at=approval.expires_at, now=now),
        "asked_at": approval.asked_at,
        "decided_at": approval.decided_at,
        "redeemed_at": approval.redeemed_at,
        "receipt": approval.receipt,
    }
