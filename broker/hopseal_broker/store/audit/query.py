"""The audit log: the rows of several tables, merged into one chronological sequence of events."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Row, Select, bindparam, exists, inspect, literal, select, tuple_
from sqlmodel import col

from hopseal.wire.jose import parse_unverified_claims
from hopseal_broker.rules.ids import compute_id_lower_bound
from hopseal_broker.rules.principals import build_agent_principal
from hopseal_broker.store.approvals.audit_events import APPROVED, DENIED, REDEEMED, REQUESTED
from hopseal_broker.store.engine import rows
from hopseal_broker.store.engine.database import Database
from hopseal_broker.store.models import Approval, ApprovalEvent, AuditEntry, Chain, Revocation, TokenRecord

PAGE = 500
MAX_KEYS_PER_QUERY = 200_000
_KEY_BATCH_GROWTH_FACTOR = 20

Event = dict[str, Any]


@dataclass(frozen=True, slots=True)
class AuditFilter:
    principal: str | None = None
    agent: str | None = None
    chain_id: str | None = None
    since: int | None = None
    until: int | None = None  # Exclusive.


class _Source(NamedTuple):
    query: Select[Any]  # It must select the columns `principal` and `chain_id`.
    build_agent_condition: Callable[[str], ColumnElement[bool]]
    build_event: Callable[[Row[Any]], Event]
    key_column: str = "id"
    time_column: str | None = None  # None if `key_column` sorts by time.


def iterate_events(database: Database, audit_filter: AuditFilter, *, newest_first: bool = False) -> Iterator[Event]:
    """Yields the events that match `audit_filter`. Within one second, they are in the order of a chain's lifecycle."""
    with database.open_connection() as connection:
        has_event_table = inspect(connection).has_table(rows.get_table(ApprovalEvent).name)
    sources = _list_sources(has_event_table=has_event_table)
    if newest_first:
        sources.reverse()
    streams = [_iterate_source(database, source, audit_filter, newest_first) for source in sources]
    return heapq.merge(*streams, key=lambda event: event["at"], reverse=newest_first)


def _iterate_source(
    database: Database, source: _Source, audit_filter: AuditFilter, newest_first: bool
) -> Iterator[Event]:
    """Reads one page per transaction, so that a slow consumer holds none open."""
    key_column = source.query.selected_columns[source.key_column]
    page_query = source.query.where(key_column.in_(bindparam("keys", expanding=True)))
    keys = _iterate_keys(database, source, audit_filter, newest_first)
    for page_keys in itertools.batched(keys, PAGE, strict=False):
        with database.open_connection() as connection:
            page = connection.execute(page_query, {"keys": page_keys}).all()
        rows_by_key = {getattr(row, source.key_column): row for row in page}
        for key in page_keys:
            if key in rows_by_key:  # Retention may have deleted the row since its key was read.
                yield source.build_event(rows_by_key[key])


def _iterate_keys(database: Database, source: _Source, audit_filter: AuditFilter, newest_first: bool) -> Iterator[str]:
    """A filtered query sorts all matching rows each time, so it selects only keys, in batches of increasing size."""
    sort_columns = [source.query.selected_columns[name] for name in (source.time_column, source.key_column) if name]
    query = _apply_filter(source, audit_filter).with_only_columns(*sort_columns, maintain_column_froms=True)
    query = query.order_by(*(column.desc() if newest_first else column for column in sort_columns))
    batch_query = query
    batch_size = PAGE
    while True:
        with database.open_connection() as connection:
            batch = connection.execute(batch_query.limit(batch_size)).all()
        yield from (row[-1] for row in batch)
        if len(batch) < batch_size:
            return
        position = tuple_(*sort_columns)
        cursor = tuple_(*(literal(value, column.type) for value, column in zip(batch[-1], sort_columns, strict=True)))
        batch_query = query.where(position < cursor if newest_first else position > cursor)
        batch_size = min(batch_size * _KEY_BATCH_GROWTH_FACTOR, MAX_KEYS_PER_QUERY)


def _apply_filter(source: _Source, audit_filter: AuditFilter) -> Select[Any]:
    query = source.query
    columns = query.selected_columns
    if audit_filter.principal is not None:
        query = query.where(columns["principal"] == audit_filter.principal)
    if audit_filter.chain_id is not None:
        query = query.where(columns["chain_id"] == audit_filter.chain_id)
    if audit_filter.agent is not None:
        query = query.where(source.build_agent_condition(audit_filter.agent))
    time_column = columns[source.time_column or source.key_column]
    convert_time: Callable[[int], object] = int if source.time_column else compute_id_lower_bound
    if audit_filter.since is not None:
        query = query.where(time_column >= convert_time(audit_filter.since))
    if audit_filter.until is not None:
        query = query.where(time_column < convert_time(audit_filter.until))
    return query


def _list_sources(*, has_event_table: bool) -> list[_Source]:
    chains = select(rows.get_table(Chain), col(Chain.id).label("chain_id"))
    tokens = _select_with_principal(TokenRecord)
    is_delegated = col(TokenRecord.path).contains(" ")
    return [
        _Source(chains, lambda agent: col(Chain.starter) == agent, _build_started_event),
        # A chain's lease and its first hop are created in the same millisecond, so their IDs do not order them.
        _Source(tokens.where(~is_delegated), _build_token_path_condition, _build_issued_event),
        _Source(tokens.where(is_delegated), _build_token_path_condition, _build_issued_event),
        *_iterate_approval_sources(has_event_table=has_event_table),
        _Source(
            _select_with_principal(Revocation),
            lambda agent: col(Revocation.revoked_by) == build_agent_principal(agent),
            _build_revoked_event,
            key_column="target",
            time_column="revoked_at",
        ),
        _Source(select(rows.get_table(AuditEntry)), lambda agent: col(AuditEntry.agent) == agent, _build_entry_event),
    ]


def _iterate_approval_sources(*, has_event_table: bool) -> Iterator[_Source]:
    """Yields the recorded events, and events derived from the approval's row for transitions that have no record.

    A transition has no record if a release before schema 0009 made it: in a database that is opened read-only and
    not migrated, in one that a restore copied receipts from, or during a rolling upgrade.
    """
    approval_columns = [
        rows.get_table(Approval).columns[name]
        for name in ("principal", "chain_id", "asker", "path", "details", "receipt")
    ]
    recorded = select(rows.get_table(ApprovalEvent), *approval_columns).join_from(ApprovalEvent, Approval)
    for event_names, time_column, build_derived_event in (
        ((REQUESTED,), "asked_at", _derive_requested_event),
        ((APPROVED, DENIED), "decided_at", _derive_decided_event),
        ((REDEEMED,), "redeemed_at", _derive_redeemed_event),
    ):
        transition_time = rows.get_table(Approval).columns[time_column]
        unrecorded = select(rows.get_table(Approval)).where(transition_time.is_not(None))
        if has_event_table:
            has_name = col(ApprovalEvent.event).in_(event_names)
            yield _Source(
                recorded.where(has_name), _build_approval_path_condition, _build_recorded_event, time_column="at"
            )
            is_recorded = exists().where(
                col(ApprovalEvent.approval_id) == col(Approval.id), has_name, col(ApprovalEvent.at) == transition_time
            )
            unrecorded = unrecorded.where(~is_recorded)
        yield _Source(unrecorded, _build_approval_path_condition, build_derived_event, time_column=time_column)


def _select_with_principal(model: type[TokenRecord | Revocation]) -> Select[Any]:
    return select(rows.get_table(model), col(Chain.principal)).join(Chain, col(Chain.id) == col(model.chain_id))


def _build_token_path_condition(agent: str) -> ColumnElement[bool]:
    return rows.has_word(col(TokenRecord.path), agent)


def _build_approval_path_condition(agent: str) -> ColumnElement[bool]:
    return rows.has_word(col(Approval.path), agent)


def _build_event(row: Row[Any], timestamp: int, name: str, agent: str | None, /, **attributes: object) -> Event:
    return {
        "at": timestamp,
        "event": name,
        "principal": row.principal,
        "agent": agent,
        "chain_id": row.chain_id,
        **attributes,
    }


def _build_started_event(chain: Row[Any]) -> Event:
    return _build_event(chain, chain.started_at, "started", chain.starter, scope=chain.scope, budget=chain.budget)


def _build_issued_event(token: Row[Any]) -> Event:
    path = token.path.split()
    holder = path[-2] if token.kind == "hop" else path[-1]
    return _build_event(token, token.issued_at, token.kind, holder, id=token.id, path=path, scope=token.scope)


def _build_approval_event(
    row: Row[Any], approval_id: str, name: str, timestamp: int, passkey_id: str | None = None
) -> Event:
    event = _build_event(
        row, timestamp, name, row.asker, approval_id=approval_id, path=row.path.split(), details=row.details
    )
    if name == APPROVED:
        event["passkey"] = passkey_id
    elif name == REDEEMED:
        # The receipt comes from the approval's row, where a key withdrawal re-signs it. It needs no verification.
        event["details"] = parse_unverified_claims(row.receipt)["redeemed"]
        event["receipt"] = row.receipt
    return event


def _build_recorded_event(row: Row[Any]) -> Event:
    return _build_approval_event(row, row.approval_id, row.event, row.at, row.passkey_id)


def _derive_requested_event(approval: Row[Any]) -> Event:
    return _build_approval_event(approval, approval.id, REQUESTED, approval.asked_at)


def _derive_decided_event(approval: Row[Any]) -> Event:
    if approval.assertion is None:
        return _build_approval_event(approval, approval.id, DENIED, approval.decided_at)
    passkey_id = approval.assertion["credential_id"]
    return _build_approval_event(approval, approval.id, APPROVED, approval.decided_at, passkey_id)


def _derive_redeemed_event(approval: Row[Any]) -> Event:
    return _build_approval_event(approval, approval.id, REDEEMED, approval.redeemed_at)


def _build_revoked_event(revocation: Row[Any]) -> Event:
    agent_prefix = build_agent_principal("")
    revoked_by = revocation.revoked_by
    agent = revoked_by.removeprefix(agent_prefix) if revoked_by.startswith(agent_prefix) else None
    return _build_event(revocation, revocation.revoked_at, "revoked", agent, id=revocation.target, by=revoked_by)


def _build_entry_event(entry: Row[Any]) -> Event:
    return _build_event(entry, entry.at, entry.event, entry.agent, **entry.facts)
