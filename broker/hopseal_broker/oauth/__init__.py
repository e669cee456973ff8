"""The OAuth endpoints that agents call."""

from starlette.types import ASGIApp

from hopseal_broker.broker import Broker
from hopseal_broker.oauth import paths
from hopseal_broker.oauth.endpoints import (
    approval_declarations,
    approval_feed,
    directory,
    introspection,
    metadata,
    pushed_authorization,
    receipts,
    revocation,
    revocation_feed,
    token,
)
from hopseal_broker.oauth.pipeline import AgentEndpoint, DocumentEndpoint

AGENT_ENDPOINTS = (
    pushed_authorization.ENDPOINT,
    token.ENDPOINT,
    approval_declarations.BACKCHANNEL_ENDPOINT,
    approval_declarations.REDEMPTION_ENDPOINT,
    receipts.ENDPOINT,
    revocation.ENDPOINT,
    introspection.ENDPOINT,
    directory.ENDPOINT,
    revocation_feed.ENDPOINT,
    approval_feed.ENDPOINT,
)


def create_endpoints(broker: Broker) -> dict[str, ASGIApp]:
    """Returns each endpoint by its path relative to the issuer."""
    metadata_endpoint = DocumentEndpoint(broker, lambda: metadata.build_metadata(broker.config))
    return {
        "/.well-known/oauth-authorization-server": metadata_endpoint,
        "/.well-known/openid-configuration": metadata_endpoint,
        paths.JWKS: DocumentEndpoint(broker, broker.keys.get_jwks),
        paths.RECEIPT_JWKS: DocumentEndpoint(broker, broker.keys.get_receipt_jwks),
        **{declaration.path: AgentEndpoint(broker, declaration) for declaration in AGENT_ENDPOINTS},
    }
