"""Checks on `authorization_details` that combine a rule for all types with the type's handler. They do no I/O."""

from hopseal.wire.authorization_details import Details, build_match_key
from hopseal.wire.display_text import normalize_text
from hopseal.wire.jose import compute_digest
from hopseal_broker.approvals.handler import build_details_mismatch_error
from hopseal_broker.approvals.registry import create_handler
from hopseal_broker.errors import InvalidScope, UnauthorizedClient, UnknownUserId
from hopseal_broker.rules import principals
from hopseal_broker.rules.downscoping import Scopes, Token
from hopseal_broker.rules.policy import Policy


def validate_request(policy: Policy, source: Token, details: Details) -> None:
    """Raises OAuthError unless the holder of `source` may request approval of `details`."""
    check_request_permission(policy, source.path[-1], source.scopes, details)
    if not principals.is_user(source.principal):
        raise UnknownUserId("This chain's principal is an agent, so there is no person to ask for approval.")


def check_request_permission(policy: Policy, asker: str, scopes: Scopes, details: Details) -> None:
    required_scope = policy.agents[asker].may_ask.get(details.type)
    if required_scope is None:
        raise UnauthorizedClient(
            f"{asker} may not ask for this approval type. Add {details.type} to agents.{asker}.may_ask."
        )
    if required_scope not in scopes:
        raise InvalidScope(f"The approval type {details.type} takes the scope {required_scope}, which this hop lacks.")
    create_handler(details).validate_request(policy, asker)


def compute_fingerprint(details: Details, source: Token) -> str:
    """Returns a digest that is equal for requests that look the same to a user. A denial blocks it in the chain."""
    denial_details = create_handler(details).get_denial_details(source.scopes)
    return compute_digest(normalize_text(build_match_key(denial_details)))


def validate_redemption_details(approved: Details, actual: Details) -> Details:
    """Returns the details that the receipt records. Raises OAuthError unless `approved` covers `actual`."""
    if actual.type != approved.type:
        raise build_details_mismatch_error()
    return create_handler(approved).validate_redemption(actual)
