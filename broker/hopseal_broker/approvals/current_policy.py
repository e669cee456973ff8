"""Applies the current config to tokens and approvals that an earlier config allowed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from hopseal_broker.approvals import checks
from hopseal_broker.broker import Broker
from hopseal_broker.config import Config
from hopseal_broker.errors import InvalidGrant, OAuthError
from hopseal_broker.rules import path_policy
from hopseal_broker.rules.downscoping import Scopes, Token
from hopseal_broker.store.models import Approval
from hopseal_broker.store.oauth import chains, tokens


def check_path(
    config: Config, principal: str, path: Sequence[str], scopes: Scopes = frozenset(), *, error_class: type[OAuthError]
) -> Scopes:
    """Returns the subset of `scopes` that `path` still carries. Raises `error_class` if `path` is no longer allowed."""
    return path_policy.compute_allowed_scopes(
        config, config.providers, principal=principal, path=path, scopes=scopes, error_class=error_class
    )


def downscope_token(config: Config, token: Token, *, error_class: type[OAuthError]) -> Token:
    scopes = check_path(config, token.principal, token.path, token.scopes, error_class=error_class)
    return token if len(scopes) == len(token.scopes) else replace(token, scopes=scopes)


async def check_chain_grant(
    broker: Broker, source: Token | Approval, path: Sequence[str], *, error_class: type[OAuthError]
) -> None:
    """Raises `error_class` if the config no longer allows the chain's initial grant. Call `check_path` first."""
    find_missing_key = partial(path_policy.find_missing_grant_key, broker.config, source.principal, path[0])
    # No token records the grant, so the chain is read, unless the config allows both.
    if not (find_missing_key(is_token_exchange=True) or find_missing_key(is_token_exchange=False)):
        return
    chain = await broker.store.read(chains.get_chain, source.chain_id)
    if chain is None:
        return  # The caller's revocation check rejects it.
    missing_key = find_missing_key(is_token_exchange=chain.vouched_at is not None)
    if missing_key:
        raise path_policy.build_missing_key_error(missing_key, path, error_class)


async def check_approval(broker: Broker, approval: Approval) -> None:
    """Raises InvalidGrant unless the agent could make the same request now.

    The approval is not cancelled, because another replica may already have a later config that allows it.
    """
    config = broker.config
    path = approval.path_ids
    source_scopes = await broker.store.read(tokens.get_scopes, approval.lineage_ids[-1])
    scopes = check_path(config, approval.principal, path, source_scopes, error_class=InvalidGrant)
    await check_chain_grant(broker, approval, path, error_class=InvalidGrant)
    try:
        checks.check_request_permission(config, approval.asker, scopes, approval.requested_details)
    except OAuthError as oauth_error:
        description = f"The config no longer allows this approval, so nothing was spent. {oauth_error.description}"
        raise InvalidGrant(description, reason="revoked") from None
