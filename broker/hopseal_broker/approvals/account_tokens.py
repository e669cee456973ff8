"""The access token that an `account` approval yields. The refresh token never leaves the broker."""

import asyncio
import json
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from hopseal.cancellation import run_uncancellable
from hopseal.http.responses import FetchError
from hopseal.wire.authorization_details import Account
from hopseal_broker.approvals import reopening
from hopseal_broker.broker import Broker
from hopseal_broker.errors import InvalidGrant, TemporarilyUnavailable
from hopseal_broker.rules.account_scopes import MARKERS, format_scope
from hopseal_broker.store.approvals import approval_secrets, requests
from hopseal_broker.store.models import Approval, ConnectionGrant
from hopseal_broker.store.users import connection_grants
from hopseal_broker.upstream import stored_credentials
from hopseal_broker.upstream.connection_client import Tokens, UnusableTokenResponse
from hopseal_broker.upstream.token_request import ErrorResponse, GrantRejected

log = logging.getLogger(__name__)

LOCK_TIMEOUT_SECONDS = 4
LOCK_POLL_INTERVAL_SECONDS = 0.02
MAX_BACKOFF_SECONDS = 30


class ThirdPartyUnavailableError(TemporarilyUnavailable):
    def __init__(self, retry_at: float | None) -> None:
        super().__init__("The third party did not issue a token. Nothing was spent.")
        self._retry_at = retry_at or 0

    def build_headers(self) -> dict[str, str]:
        return {"Retry-After": str(max(1, math.ceil(self._retry_at - time.time())))}


@asynccontextmanager
async def acquire_encrypted_token(broker: Broker, approval: Approval, account: Account) -> AsyncIterator[str | None]:
    """Yields the encrypted token while holding the grant's refresh lock, so a concurrent retry cannot invalidate it.

    Yields None if `approval` has changed, or was reopened because the user must reconnect or review a wider scope.
    """
    if account.connection not in broker.config.connections:
        raise InvalidGrant("The connection is no longer in the config. Nothing was spent.")
    grant = None
    try:
        grant = await _acquire_refresh_lock(broker, approval, account)
        current = await broker.store.read(requests.get_approval, approval.id)
        if current is None or current.state != approval.state or current.nonce != approval.nonce:
            yield None
        else:
            tokens = None
            if grant:
                tokens = await run_uncancellable(_refresh_tokens(broker, grant, set(account.scope.split())))
            yield await _encrypt_token_or_reopen(broker, approval, account, tokens)
    except FetchError as error:
        log.warning("No token from the connection %s: %a", account.connection, str(error))
        raise ThirdPartyUnavailableError(grant.retry_at if grant else None) from None
    finally:
        if grant:
            await broker.store.write(connection_grants.release_refresh_lock, grant)


async def _encrypt_token_or_reopen(
    broker: Broker, approval: Approval, account: Account, tokens: Tokens | None
) -> str | None:
    approved_scopes = approval.wider_scopes.union(account.scope.split())
    if tokens is None or not tokens.scopes <= approved_scopes:
        wider_scope = tokens.scope if tokens else approval.wider_scope
        await broker.store.write(
            reopening.reopen_approval, approval, wider_scope, broker.config.notify, now=time.time()
        )
        return None
    members: dict[str, object] = {
        **tokens.members,
        "access_token": tokens.access_token,
        "token_type": "Bearer",
        "scope": format_scope(tokens.scopes - MARKERS),
    }
    if tokens.expires_in:
        members["expires_in"] = tokens.expires_in
    return broker.vault.encrypt(approval_secrets.build_encryption_purpose(approval.id), json.dumps(members).encode())


async def _refresh_tokens(broker: Broker, grant: ConnectionGrant, requested_scopes: set[str]) -> Tokens | None:
    """Returns None if `grant` no longer covers `requested_scopes`."""
    # Another worker may have ended or downscoped the grant before this one acquired the lock.
    if not requested_scopes <= grant.scopes:
        return None
    plaintext = broker.vault.decrypt(grant.purpose, grant.sealed)
    if stored_credentials.has_shared_token(grant):
        shared_tokens = stored_credentials.decode_shared_token(grant, plaintext, now=time.time())
        if shared_tokens is None:
            await _end_grant(broker, grant, "its only access token expired")
        return shared_tokens
    # The upper bound disregards a retry_at that was written under a wrong clock.
    if grant.retry_at and 0 < grant.retry_at - time.time() <= MAX_BACKOFF_SECONDS:
        raise ThirdPartyUnavailableError(grant.retry_at)
    client = broker.create_connection_client(grant.connection)
    refresh_token = plaintext.decode()
    try:
        tokens = await client.refresh(refresh_token, requested=requested_scopes, granted=set(grant.scopes))
    except GrantRejected as error:
        await _end_grant(broker, grant, f"the token endpoint responded with {error}")
        return None
    except FetchError as error:
        _schedule_retry(grant, error.retry_after if isinstance(error, ErrorResponse) else 0)
        if isinstance(error, UnusableTokenResponse):
            await _store_refresh_token(broker, grant, error.refresh_token or refresh_token)
        raise
    grant.failure_count = None
    grant.retry_at = None
    grant.wider_scope = None if tokens.scopes <= requested_scopes else tokens.scope
    covers_request = requested_scopes <= tokens.scopes
    if not covers_request:
        grant.scope = tokens.scope  # Some servers downscope a rotated refresh token along with its access token.
    was_stored = await _store_refresh_token(broker, grant, tokens.refresh_token or refresh_token)
    return tokens if was_stored and covers_request else None


def _schedule_retry(grant: ConnectionGrant, retry_after: int) -> None:
    """The first retry is immediate. Later delays double from 2 seconds."""
    failure_count = grant.failure_count or 0
    delay = 2 ** min(failure_count, 10) if failure_count else 0
    grant.failure_count = failure_count + 1
    grant.retry_at = time.time() + min(max(delay, retry_after), MAX_BACKOFF_SECONDS)


async def _end_grant(broker: Broker, grant: ConnectionGrant, reason: str) -> None:
    log.warning("A grant at the connection %s has ended: %s.", grant.connection, reason)
    await broker.store.write(
        connection_grants.mark_ended, grant, broker.vault.encrypt(grant.purpose, b""), now=time.time()
    )


async def _store_refresh_token(broker: Broker, grant: ConnectionGrant, refresh_token: str) -> bool:
    """Returns False if the user removed or replaced `grant` during the refresh."""
    grant.sealed = broker.vault.encrypt(grant.purpose, refresh_token.encode())
    if await broker.store.write(connection_grants.update_grant, grant):
        return True
    if not await broker.store.read(connection_grants.get_grant, grant.principal, grant.connection):
        await broker.create_connection_client(grant.connection).revoke(refresh_token)
    return False


async def _acquire_refresh_lock(broker: Broker, approval: Approval, account: Account) -> ConnectionGrant | None:
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while grant := await broker.store.read(connection_grants.find_covering_grant, approval.principal, account):
        if grant.busy_until <= time.time():
            locked_grant = await broker.store.write(connection_grants.acquire_refresh_lock, grant, now=time.time())
            if locked_grant:
                return locked_grant
        if time.monotonic() > deadline:
            raise FetchError(f"the refresh lock was not acquired within {LOCK_TIMEOUT_SECONDS} seconds")
        await asyncio.sleep(LOCK_POLL_INTERVAL_SECONDS)
    return None
