"""Returning an approved request to its user for a new decision."""

import secrets

from sqlalchemy import Connection

from hopseal_broker.config import Notify
from hopseal_broker.rules.approvals import build_nonce
from hopseal_broker.store.approvals import notification_queue, requests
from hopseal_broker.store.models import Approval


def reopen_approval(
    connection: Connection, approval: Approval, wider_scope: str | None, notify: Notify, *, now: float
) -> None:
    """Makes `approval` pending under a new nonce, which invalidates its assertion. Its audit events remain."""
    nonce = build_nonce(secrets.token_urlsafe(32), approval.binding_message, wider_scope)
    if requests.mark_pending(connection, approval, nonce=nonce, wider_scope=wider_scope, now=now):
        requests.reset_auth_requests(connection, approval.id)
        notification_queue.delete_notifications(connection, approval.id)
        notification_queue.enqueue_notifications(connection, approval, notify, now=now)
