"""Users' push subscriptions."""

from sqlalchemy import Connection, delete, select, update
from sqlmodel import col

from hopseal_broker.errors import OAuthError, PageError
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Device, Push, UserSession
from hopseal_broker.store.users import sessions

MAX_DEVICES = 10


def list_devices(connection: Connection, principal: str) -> list[Device]:
    query = select(rows.get_table(Device)).filter_by(principal=principal)
    return rows.fetch_rows(connection, Device, query.order_by(col(Device.created_at), col(Device.id)))


def add_device(connection: Connection, device: Device, session: UserSession) -> None:
    """Stores `device`. A browser that several users share belongs to the last user who added it."""
    sessions.require_active_session(connection, session)
    if sum(other.id != device.id for other in list_devices(connection, device.principal)) >= MAX_DEVICES:
        raise PageError("too_many_devices", f"You have {MAX_DEVICES} devices already. Remove one on your account page.")
    rows.upsert_row(connection, device)


def remove_device(connection: Connection, device_id: str, *, principal: str) -> None:
    has_id = (col(Device.id) == device_id) | (col(Device.original_id) == device_id)
    connection.execute(delete(Device).filter_by(principal=principal).where(has_id))


def renew_device(connection: Connection, old_id: str, device: Device) -> None:
    """Replaces a subscription, and moves its queued pushes to the new one."""
    if not connection.execute(delete(Device).filter_by(id=old_id, principal=device.principal)).rowcount:
        raise _build_unknown_device_error()
    rows.upsert_row(connection, device)
    if device.id != old_id:
        already_queued = select(col(Push.approval_id)).filter_by(destination=device.id).correlate(None)
        movable = update(Push).filter_by(destination=old_id).where(col(Push.approval_id).not_in(already_queued))
        connection.execute(movable.values(destination=device.id, attempts=0))


def get_device(connection: Connection, device_id: str) -> Device:
    if (device := rows.find_row(connection, Device, col(Device.id) == device_id)) is None:
        raise _build_unknown_device_error()
    return device


def _build_unknown_device_error() -> OAuthError:
    return PageError("no_such_device", "old_endpoint and old_auth match no registered device.", status=404)
