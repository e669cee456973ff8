"""Inviting, listing, disabling and enabling users."""

import time
from dataclasses import dataclass, field

from hopseal_broker.admin.deployment import Deployment, QueryResult, query_if_created
from hopseal_broker.admin.name_resolution import parse_user, resolve_user
from hopseal_broker.config import Config
from hopseal_broker.errors import OperatorError
from hopseal_broker.store.audit import entries, reports
from hopseal_broker.store.oauth import bulk_revocation, revocations
from hopseal_broker.store.users import invites, passkeys

_NEW_USER_HINT = "If the name is exact, add --new."
_USER_LIST_HINT = "`hopseal user list` shows the principals."


@dataclass(frozen=True, slots=True)
class InviteResult:
    principal: str
    secret: str = field(repr=False)
    reset_counts: bulk_revocation.ResetCounts | None


@dataclass(frozen=True, slots=True)
class DisableResult:
    principal: str
    revoked_chain_count: int


@dataclass(frozen=True, slots=True)
class EnableResult:
    principal: str
    was_disabled: bool


def invite_user(
    config: Config, name: str, *, actor: str | None, reset: bool = False, is_new: bool = False
) -> InviteResult:
    """Creates an invite for a first passkey.

    `reset` first removes the user's credentials and revokes their chains. `is_new` skips the near-match check.
    """
    deployment = Deployment(config, create=not reset)
    if reset:
        principal = resolve_user(deployment, name, remediation=_USER_LIST_HINT)
    elif is_new:
        principal = parse_user(config, name)
    else:
        principal = resolve_user(deployment, name, remediation=_NEW_USER_HINT, allow_distinct_name=True)
    parse_user(config, principal)  # A user of a removed provider can be disabled, but not invited.

    action = "user invite --reset" if reset else "user invite"
    with deployment.begin_audited_transaction(action, actor=actor, principal=principal) as connection:
        if revocations.find_revoked_ids(connection, [principal]):
            raise OperatorError(f"{principal} is disabled. Run `hopseal user enable` first.")
        reset_counts = None
        if reset:
            reset_counts = bulk_revocation.reset_user(connection, principal, by=entries.OPERATOR, now=time.time())
        if passkeys.has_passkey(connection, principal):
            raise OperatorError(
                f"{principal} has a passkey, and an invite enrols only the first one. If it is lost, add --reset."
            )
        secret = invites.create_invite(connection, principal, now=time.time())
    return InviteResult(principal, secret, reset_counts)


def list_users(config: Config) -> QueryResult:
    return query_if_created(config, reports.list_users)


def disable_user(config: Config, name: str, *, actor: str | None, is_new: bool = False) -> DisableResult:
    """Revokes the user's chains and sessions. With `is_new`, the user need not exist yet."""
    deployment = Deployment(config)
    principal = parse_user(config, name) if is_new else resolve_user(deployment, name, remediation=_NEW_USER_HINT)
    with deployment.begin_audited_transaction("user disable", actor=actor, principal=principal) as connection:
        revoked_chain_count = bulk_revocation.disable_user(connection, principal, by=entries.OPERATOR, now=time.time())
    return DisableResult(principal, revoked_chain_count)


def enable_user(config: Config, name: str, *, actor: str | None) -> EnableResult:
    deployment = Deployment(config)
    principal = resolve_user(deployment, name, remediation=_USER_LIST_HINT)
    with deployment.begin_audited_transaction("user enable", actor=actor, principal=principal) as connection:
        was_disabled = bulk_revocation.enable_principal(connection, principal)
    return EnableResult(principal, was_disabled)
