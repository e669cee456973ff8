"""Authorization server metadata (RFC 8414)."""

from typing import Any

from hopseal.wire import authorization_details
from hopseal.wire.jose import ALGORITHMS
from hopseal_broker.config import Config
from hopseal_broker.oauth import paths
from hopseal_broker.oauth.grants import GRANTS


def build_metadata(config: Config) -> dict[str, Any]:
    return {
        "issuer": config.issuer,
        "authorization_endpoint": config.url(paths.AUTHORIZATION),
        "token_endpoint": config.url(paths.TOKEN),
        "backchannel_authentication_endpoint": config.url(paths.BACKCHANNEL),
        "approval_redemption_endpoint": config.url(paths.REDEMPTION),
        "receipts_endpoint": config.url(paths.RECEIPTS),
        "revocation_endpoint": config.url(paths.REVOCATION),
        "revocation_feed_endpoint": config.url(paths.FEED),
        "approval_feed_endpoint": config.url(paths.APPROVAL_FEED),
        "directory_endpoint": config.url(paths.DIRECTORY),
        "introspection_endpoint": config.url(paths.INTROSPECTION),
        "pushed_authorization_request_endpoint": config.url(paths.PUSHED_REQUEST),
        "jwks_uri": config.url(paths.JWKS),
        "receipt_jwks_uri": config.url(paths.RECEIPT_JWKS),
        "scopes_supported": ["openid", *config.scopes],
        "grant_types_supported": list(GRANTS),
        "response_types_supported": ["code"],
        "response_modes_supported": ["query"],
        "code_challenge_methods_supported": ["S256"],
        "authorization_response_iss_parameter_supported": True,
        "request_uri_parameter_supported": False,
        "token_endpoint_auth_methods_supported": ["private_key_jwt"],
        "token_endpoint_auth_signing_alg_values_supported": ALGORITHMS,
        "revocation_endpoint_auth_methods_supported": ["private_key_jwt"],
        "revocation_endpoint_auth_signing_alg_values_supported": ALGORITHMS,
        "introspection_endpoint_auth_methods_supported": ["private_key_jwt"],
        "introspection_endpoint_auth_signing_alg_values_supported": ALGORITHMS,
        "dpop_signing_alg_values_supported": ALGORITHMS,
        "backchannel_token_delivery_modes_supported": ["poll"],
        "authorization_details_types_supported": [*authorization_details.TYPES, authorization_details.Budget.type],
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": ["ES256"],
    }
