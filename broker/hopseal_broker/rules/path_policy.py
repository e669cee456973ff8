"""Checks a previously issued path against the current config."""

from collections.abc import Collection, Sequence
from itertools import pairwise

from hopseal_broker.errors import OAuthError
from hopseal_broker.rules import principals
from hopseal_broker.rules.downscoping import Scopes
from hopseal_broker.rules.policy import Policy


def compute_allowed_scopes(
    policy: Policy,
    provider_names: Collection[str],
    *,
    principal: str,
    path: Sequence[str],
    scopes: Scopes,
    error_class: type[OAuthError],
) -> Scopes:
    """Returns the subset of `scopes` that every edge of `path` still allows.

    Raises:
        OAuthError: An `error_class` with reason `revoked`, if the config no longer has an agent or edge of `path`, or
            no longer lets `path[0]` act for `principal`.
    """
    if missing_key := _find_missing_start_key(policy, provider_names, principal, path[0]):
        raise build_missing_key_error(missing_key, path, error_class)
    for caller, callee in pairwise(path):
        # The config's validation ensures that the callee of every edge is an agent.
        edge_scopes = policy.agents[caller].may_call.get(callee)
        if edge_scopes is None:
            raise build_missing_key_error(f"agents.{caller}.may_call.{callee}", path, error_class)
        scopes &= edge_scopes
    return scopes


def build_missing_key_error(missing_key: str, path: Sequence[str], error_class: type[OAuthError]) -> OAuthError:
    description = f"The config no longer has {missing_key}, which the path {' > '.join(path)} depends on."
    return error_class(description, reason="revoked")


def find_missing_grant_key(policy: Policy, principal: str, client_id: str, *, is_token_exchange: bool) -> str | None:
    """Returns the config key that `client_id` lacks to start a user's chain by token exchange or by code, if any."""
    client = policy.agents[client_id]
    realm = principal.partition("|")[0]
    if realm == principals.AGENT:
        return None
    if is_token_exchange:
        return None if realm in client.starts_from else f"agents.{client_id}.starts_from.{realm}"
    return None if client.redirect_uris else f"agents.{client_id}.redirect_uris"


def _find_missing_start_key(
    policy: Policy, provider_names: Collection[str], principal: str, client_id: str
) -> str | None:
    """Returns a missing config key if no grant lets `client_id` start a chain for `principal`."""
    client = policy.agents.get(client_id)
    if client is None:
        return f"agents.{client_id}"
    realm = principal.partition("|")[0]
    if realm == principals.AGENT:
        return None if client.acts_alone else f"agents.{client_id}.acts_alone"
    if realm != principals.LOCAL and realm not in provider_names:
        return f"providers.{realm}"
    missing_exchange_key = find_missing_grant_key(policy, principal, client_id, is_token_exchange=True)
    if missing_exchange_key is None:
        return None
    missing_code_key = find_missing_grant_key(policy, principal, client_id, is_token_exchange=False)
    if missing_code_key is None:
        return None
    return missing_code_key if realm == principals.LOCAL else missing_exchange_key
