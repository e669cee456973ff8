"""Pushed authorization requests (RFC 9126)."""

import secrets

from sqlalchemy import ColumnElement, Connection, update
from sqlmodel import col

from hopseal.wire.jose import compute_digest
from hopseal_broker.errors import InvalidRequestUri, OAuthError
from hopseal_broker.rules.forms import Form
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import PushedRequest, UserSession

LIFETIME_SECONDS = 590  # Long enough for the user to sign in and enrol before deciding.


def save_request(connection: Connection, parameters: str, *, now: float) -> str:
    """Stores the form-encoded `parameters`, and returns their `request_uri`."""
    uri = f"urn:ietf:params:oauth:request_uri:{secrets.token_urlsafe(32)}"
    rows.insert_row(
        connection,
        PushedRequest(digest=compute_digest(uri), parameters=parameters, expires_at=int(now) + LIFETIME_SECONDS),
    )
    return uri


def get_parameters(connection: Connection, uri: str, *, client_id: str | None, now: float) -> Form:
    """Returns the pushed parameters. Raises InvalidRequestUri if `uri` is unknown, expired or not `client_id`'s."""
    is_unexpired = col(PushedRequest.expires_at) > int(now)
    request = rows.find_row(connection, PushedRequest, col(PushedRequest.digest) == compute_digest(uri), is_unexpired)
    if request is None:
        raise _build_invalid_uri_error()
    form = Form(request.parameters.encode())
    if form["client_id"] != client_id:
        raise _build_invalid_uri_error()
    return form


def require_undecided(connection: Connection, uri: str) -> None:
    is_undecided = col(PushedRequest.session_digest).is_(None)
    if not rows.find_row(connection, PushedRequest, col(PushedRequest.digest) == compute_digest(uri), is_undecided):
        raise _build_invalid_uri_error()


def consume_request(connection: Connection, uri: str, *, session: UserSession, allow_repeat: bool) -> None:
    """Enforces single use (RFC 9126 §4). Only a decision consumes `uri`, so a page reload or a sign-in does not.

    `allow_repeat` also accepts a request that `session` has already consumed.
    """
    decided_by = col(PushedRequest.session_digest)
    is_usable: ColumnElement[bool] = decided_by.is_(None)
    if allow_repeat:
        is_usable |= decided_by == session.digest
    statement = update(PushedRequest).filter_by(digest=compute_digest(uri)).where(is_usable)
    if not connection.execute(statement.values(session_digest=session.digest)).rowcount:
        raise _build_invalid_uri_error()


def _build_invalid_uri_error() -> OAuthError:
    return InvalidRequestUri("The request_uri is unknown, used, expired or another app's. Push a new one.")
