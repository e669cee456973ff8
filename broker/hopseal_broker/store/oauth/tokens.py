"""Records hops and leases. This is the hot path: a batch takes four statements, whatever its size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection

from hopseal_broker.errors import InvalidClient, InvalidGrant, InvalidRequest, InvalidTarget, OAuthError
from hopseal_broker.rules.downscoping import Token
from hopseal_broker.rules.principals import build_agent_principal
from hopseal_broker.store.engine import batch_statements
from hopseal_broker.store.models import TokenRecord
from hopseal_broker.store.oauth import replay_cache, revocations


class SingleUseCredential(NamedTuple):
    key: str
    expires_at: int
    error_class: type[OAuthError]  # Raised for a replay.
    display_name: str  # Used in the error description.


class Ancestry(NamedTuple):
    lineage: str  # The chain ID, each ancestor's ID and the token's own, separated by spaces.
    horizon: int  # The maximum expiry of a lease derived from the token.


@dataclass(slots=True)
class CommitEntry:
    """One request's writes: the credentials that it consumes, and the `token` that it derives from `source`, if any."""

    credentials: Sequence[SingleUseCredential]
    token: Token | None = None
    source: Token | None = None
    agent_id: str | None = None  # The client. If set, the entry is rejected when that agent is disabled.


def record_entries(connection: Connection, entries: Sequence[CommitEntry]) -> list[OAuthError | None]:
    """Returns each entry's error, or None if it was recorded. A rejected entry still consumes its credentials."""
    if not entries:
        return []
    expiry_by_key: dict[str, int] = {}
    for entry in entries:
        for credential in entry.credentials:
            expiry_by_key.setdefault(credential.key, credential.expires_at)
    unused_keys = replay_cache.consume_keys(connection, expiry_by_key)
    ancestries = _load_ancestries(connection, [entry.source.id for entry in entries if entry.source])
    targets = {build_agent_principal(agent_id) for entry in entries for agent_id in _list_agent_ids(entry)}
    for source_ancestry in ancestries.values():
        targets.update(source_ancestry.lineage.split())
    revoked_ids = revocations.find_revoked_ids(connection, targets)

    outcomes: list[OAuthError | None] = []
    records = []
    for entry in entries:
        oauth_error = _check_replay(entry.credentials, unused_keys) or _check_disabled_agents(entry, revoked_ids)
        if oauth_error is None and entry.token and entry.source:
            ancestry = ancestries.get(entry.source.id)
            if ancestry and revoked_ids.isdisjoint(ancestry.lineage.split()):
                records.append(_build_record(entry.token, ancestry))
            else:
                error_class = InvalidGrant if entry.source.kind == "lease" else InvalidRequest
                oauth_error = _build_revoked_error(entry.source, error_class)
        outcomes.append(oauth_error)
    if records:
        batch_statements.insert_rows(connection, TokenRecord, records)
    return outcomes


def record_start(connection: Connection, lease: Token, hop: Token) -> None:
    """Records a chain's first lease and hop. Raises OAuthError if the user or either agent is disabled."""
    revoked_ids = revocations.find_revoked_ids(connection, [lease.principal, *map(build_agent_principal, hop.path)])
    if oauth_error := _check_disabled_agents(CommitEntry((), hop, lease, lease.path[0]), revoked_ids):
        raise oauth_error
    if revoked_ids:
        raise InvalidGrant("The user is disabled. The operator can undo that with `hopseal user enable`.")
    lease_record = _build_record(lease, Ancestry(lease.chain_id, lease.chain_expires_at))
    hop_record = _build_record(hop, Ancestry(lease_record["lineage"], lease_record["horizon"]))
    batch_statements.insert_rows(connection, TokenRecord, [lease_record, hop_record])


def find_live_ancestry(connection: Connection, token_id: str) -> Ancestry | None:
    """Returns None if `token_id` has no record, or if it or an ancestor is revoked."""
    ancestry = _load_ancestries(connection, [token_id]).get(token_id)
    if ancestry is None or revocations.find_revoked_ids(connection, ancestry.lineage.split()):
        return None
    return ancestry


def get_scopes(connection: Connection, token_id: str) -> frozenset[str]:
    """Returns the recorded scopes of `token_id`, or an empty set if it has no record."""
    records = batch_statements.look_up_rows(connection, TokenRecord, [token_id], "scope")
    return frozenset(scope for _, scope_text in records for scope in scope_text.split())


def require_live(connection: Connection, source: Token) -> Ancestry:
    if ancestry := find_live_ancestry(connection, source.id):
        return ancestry
    raise _build_revoked_error(source, InvalidRequest)


def _load_ancestries(connection: Connection, token_ids: list[str]) -> dict[str, Ancestry]:
    records = (
        batch_statements.look_up_rows(connection, TokenRecord, token_ids, "lineage", "horizon") if token_ids else ()
    )
    return {token_id: Ancestry(lineage, horizon) for token_id, lineage, horizon in records}


def _list_agent_ids(entry: CommitEntry) -> list[str]:
    return [agent_id for agent_id in (entry.agent_id, entry.token and entry.token.path[-1]) if agent_id]


def _check_disabled_agents(entry: CommitEntry, revoked_ids: set[str]) -> OAuthError | None:
    if not revoked_ids:
        return None
    for agent_id in _list_agent_ids(entry):
        if build_agent_principal(agent_id) in revoked_ids:
            error_class = InvalidClient if agent_id == entry.agent_id else InvalidTarget
            description = f"{agent_id} is disabled. The operator can undo that with `hopseal agent enable`."
            return error_class(description)
    return None


def _check_replay(credentials: Sequence[SingleUseCredential], unused_keys: set[str]) -> OAuthError | None:
    replayed = [credential for credential in credentials if credential.key not in unused_keys]
    # A later entry of the same batch may replay these credentials.
    unused_keys.difference_update(credential.key for credential in credentials)
    if not replayed:
        return None
    credential = replayed[0]
    return credential.error_class(f"The {credential.display_name} was used before. Sign a new one for each request.")


def _build_revoked_error(source: Token, error_class: type[OAuthError]) -> OAuthError:
    return error_class(
        f"This {source.kind}, or a token or chain that it derives from, has been revoked.", reason="revoked"
    )


def _build_record(token: Token, source: Ancestry) -> dict[str, Any]:
    return {
        "id": token.id,
        "chain_id": token.chain_id,
        "kind": token.kind,
        "lineage": f"{source.lineage} {token.id}",
        "path": " ".join(token.path),
        "audience": token.path[-1] if token.kind == "hop" else None,
        "scope": " ".join(sorted(token.scopes)),
        "issued_at": token.issued_at,
        "expires_at": token.expires_at,
        "horizon": token.expires_at if token.kind == "lease" else source.horizon,
    }
