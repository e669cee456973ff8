"""Applying to a restored database what the database that it replaces withdrew or recorded after the backup."""

from sqlalchemy import Connection, delete, func, select, update
from sqlmodel import SQLModel, col

from hopseal_broker.errors import OperatorError
from hopseal_broker.store.approvals import receipts
from hopseal_broker.store.audit import entries as audit
from hopseal_broker.store.engine import rows
from hopseal_broker.store.maintenance.replaced_database import ReplacedDatabase
from hopseal_broker.store.models import (
    Approval,
    ApprovalEvent,
    AuditEntry,
    AuthRequest,
    Chain,
    ConnectionGrant,
    Device,
    Passkey,
    Pin,
    ReceiptGap,
    SigningKey,
    TokenRecord,
    VapidKey,
)
from hopseal_broker.store.oauth import signing_keys


def is_same_deployment(connection: Connection, replaced: ReplacedDatabase) -> bool:
    """After a loss, a broker may have created an empty database. The VAPID key outlasts `key rotate --now`."""
    vapid_keys = {key.sealed for key in _list_rows(connection, VapidKey)}
    key_ids = {key.kid for key in signing_keys.list_signing_keys(connection)}
    return any(key.sealed in vapid_keys for key in replaced.list_rows(VapidKey)) or any(
        key.kid in key_ids for key in replaced.list_rows(SigningKey)
    )


def reconcile_database(connection: Connection, replaced: ReplacedDatabase) -> None:
    """Adds no passkey, device or connected account: the restore may be meant to remove one that an intruder added."""
    restored_actions = _list_rows(connection, AuditEntry, event=audit.OPERATOR)
    replaced_actions = replaced.list_rows(AuditEntry, col(AuditEntry.event) == audit.OPERATOR)
    later_actions = _subtract_entries(replaced_actions, restored_actions)
    _reject_divergent_history(connection, replaced, later_actions)
    _reconcile_passkeys(connection, replaced)
    _reconcile_devices(connection, replaced)
    _reconcile_connection_grants(connection, replaced)
    _reconcile_signing_keys(connection, replaced, later_actions, _subtract_entries(restored_actions, replaced_actions))
    _reconcile_pins(connection, replaced, later_actions)
    _copy_receipts(connection, replaced)
    for row in (*later_actions, *replaced.list_rows(ReceiptGap)):
        rows.insert_row_if_new(connection, row)


def get_restore_point(connection: Connection) -> int:
    """Returns the time of the latest activity that the database records."""
    columns = (AuditEntry.at, Passkey.created_at, Device.created_at, ConnectionGrant.connected_at)
    return max(connection.scalar(select(func.max(col(column)))) or 0 for column in columns)


def _reject_divergent_history(
    connection: Connection, replaced: ReplacedDatabase, later_actions: list[AuditEntry]
) -> None:
    """A credential that the replaced database lacks counts as removed, unless a restore of its own dropped it."""
    creation_times = [
        *_list_missing_creation_times(connection, replaced, Passkey, "created_at"),
        *_list_missing_creation_times(connection, replaced, Device, "created_at"),
        *_list_missing_creation_times(connection, replaced, ConnectionGrant, "connected_at"),
    ]
    for entry in later_actions:
        if entry.facts.get("action") != "restore":
            continue
        restore_point = entry.facts.get("restore_point", 0)
        if dropped_count := sum(restore_point < created_at <= entry.at for created_at in creation_times):
            raise OperatorError(
                "The replaced database was itself restored from an earlier backup, so it cannot tell whether "
                f"{dropped_count} of this backup's passkeys, devices and connected accounts were removed. "
                'Nothing was changed. Follow "Restoring a later backup" in docs/backup.md.'
            )


def _list_missing_creation_times(
    connection: Connection,
    replaced: ReplacedDatabase,
    model: type[Passkey | Device | ConnectionGrant],
    column_name: str,
) -> list[int]:
    known_ids = {row.id for row in replaced.list_rows(model)}
    return [getattr(row, column_name) for row in _list_rows(connection, model) if row.id not in known_ids]


def _list_rows[Row: SQLModel](connection: Connection, model: type[Row], **columns: str) -> list[Row]:
    return rows.fetch_rows(connection, model, select(rows.get_table(model)).filter_by(**columns))


def _subtract_entries(entries: list[AuditEntry], excluded: list[AuditEntry]) -> list[AuditEntry]:
    excluded_ids = {entry.id for entry in excluded}
    return [entry for entry in entries if entry.id not in excluded_ids]


def _reconcile_passkeys(connection: Connection, replaced: ReplacedDatabase) -> None:
    replaced_passkeys = {(row.id, row.principal, row.public_key): row for row in replaced.list_rows(Passkey)}
    for passkey in _list_rows(connection, Passkey):
        latest = replaced_passkeys.get((passkey.id, passkey.principal, passkey.public_key))
        if latest is None:
            connection.execute(delete(Passkey).filter_by(id=passkey.id))
        elif latest.sign_count > passkey.sign_count:
            usage = {"sign_count": latest.sign_count, "used_at": latest.used_at}
            connection.execute(update(Passkey).filter_by(id=passkey.id).values(usage))


def _reconcile_devices(connection: Connection, replaced: ReplacedDatabase) -> None:
    replaced_devices = {(row.id, row.principal) for row in replaced.list_rows(Device)}
    for device in _list_rows(connection, Device):
        if (device.id, device.principal) not in replaced_devices:
            connection.execute(delete(Device).filter_by(id=device.id))


def _reconcile_connection_grants(connection: Connection, replaced: ReplacedDatabase) -> None:
    replaced_grants = {(row.principal, row.connection, row.id): row for row in replaced.list_rows(ConnectionGrant)}
    for grant in _list_rows(connection, ConnectionGrant):
        if latest := replaced_grants.get((grant.principal, grant.connection, grant.id)):
            rows.upsert_row(connection, latest)  # Its refresh token may have rotated.
        else:
            connection.execute(delete(ConnectionGrant).filter_by(principal=grant.principal, id=grant.id))


def _reconcile_signing_keys(
    connection: Connection,
    replaced: ReplacedDatabase,
    replaced_only_actions: list[AuditEntry],
    restored_only_actions: list[AuditEntry],
) -> None:
    """Either side may be the newer one. A withdrawal that only one side records covers the other side's keys."""
    if _has_key_withdrawal(replaced_only_actions):
        connection.execute(delete(SigningKey))
    if not _has_key_withdrawal(restored_only_actions):
        for key in replaced.list_rows(SigningKey):
            if not rows.insert_row_if_new(connection, key) and key.sealed is None:
                connection.execute(update(SigningKey).filter_by(kid=key.kid).values(sealed=None))


def _has_key_withdrawal(actions: list[AuditEntry]) -> bool:
    return any(entry.facts.get("action") == "key rotate --now" for entry in actions)


def _reconcile_pins(connection: Connection, replaced: ReplacedDatabase, later_actions: list[AuditEntry]) -> None:
    pin_actions = ("agent pin", "agent pin --remove")
    for agent_id in {entry.agent for entry in later_actions if entry.facts.get("action") in pin_actions}:
        connection.execute(delete(Pin).filter_by(agent_id=agent_id))
    for pin in replaced.list_rows(Pin):
        rows.insert_row_if_new(connection, pin)


def _copy_receipts(connection: Connection, replaced: ReplacedDatabase) -> None:
    """Copies missing receipts with their chains and tokens, which the receipts endpoint queries."""
    is_redeemed = col(Approval.receipt).is_not(None)
    known_ids = set(connection.scalars(select(col(Approval.id)).where(is_redeemed)))
    missing = [approval for approval in replaced.list_rows(Approval, is_redeemed) if approval.id not in known_ids]
    for chain_id in {approval.chain_id for approval in missing}:
        for chain in replaced.list_rows(Chain, col(Chain.id) == chain_id):
            rows.upsert_row(connection, chain)
        for token in replaced.list_rows(TokenRecord, col(TokenRecord.chain_id) == chain_id):
            rows.insert_row_if_new(connection, token)
    for approval in sorted(missing, key=lambda row: (row.redemption_position or 0, row.redeemed_at or 0)):
        next_position = receipts.get_next_position(connection, now=approval.redeemed_at or 0)
        approval.redemption_position = max(next_position, approval.redemption_position or 0)
        same_key = update(Approval).filter_by(
            chain_id=approval.chain_id, asker=approval.asker, request_key=approval.request_key
        )
        connection.execute(same_key.values(request_key=None))  # An earlier approval may hold the unique key.
        rows.upsert_row(connection, approval)
        for event in replaced.list_rows(ApprovalEvent, col(ApprovalEvent.approval_id) == approval.id):
            rows.insert_row_if_new(connection, event)
        for request in replaced.list_rows(AuthRequest, col(AuthRequest.approval_id) == approval.id):
            rows.upsert_row(connection, request)
