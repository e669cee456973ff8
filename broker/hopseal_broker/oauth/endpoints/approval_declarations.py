"""The declarations of the endpoints that request and redeem an approval."""

from hopseal_broker.errors import (
    AccessDenied,
    AlreadyRedeemed,
    ExpiredLoginHintToken,
    InvalidAuthorizationDetails,
    InvalidBindingMessage,
    InvalidGrant,
    InvalidScope,
    UnauthorizedClient,
    UnknownUserId,
)
from hopseal_broker.oauth import paths
from hopseal_broker.oauth.declarations import EndpointDeclaration
from hopseal_broker.oauth.endpoints import backchannel, redemption
from hopseal_broker.rules import authorization_details
from hopseal_broker.rules.parameters import Parameter, index_by_name

_DETAILS = Parameter(
    "authorization_details",
    "A JSON array of one object.",
    is_required=True,
    format="details",
    max_length=authorization_details.MAX_LENGTH,
    error_class=InvalidAuthorizationDetails,
)

BACKCHANNEL_ENDPOINT = EndpointDeclaration(
    path=paths.BACKCHANNEL,
    handler=backchannel.request_approval,
    summary="Request an approval from the chain's principal",
    description="A CIBA backchannel request, in poll mode.",
    parameters=index_by_name(
        Parameter("login_hint_token", "The caller's inbound hop, or its lease.", is_required=True, format="jwt"),
        _DETAILS,
        Parameter("scope", "openid adds an ID token to the approval token. Other values are ignored."),
        Parameter(
            "binding_message",
            "Shown on the approval page and signed.",
            format="display_text",
            max_length=100,
            error_class=InvalidBindingMessage,
        ),
        Parameter(
            "requested_expiry",
            "Seconds. It can only shorten the approval's lifetime.",
            pattern="[1-9][0-9]{0,8}",
            error_description="requested_expiry must be a positive whole number of seconds.",
        ),
        Parameter(
            "request_key",
            "Unique per chain and requesting agent. With the same details and path, it returns a new auth_req_id "
            "for the same approval, in any state.",
            format="display_text",
            max_length=128,
        ),
        Parameter("login_hint", "The chain determines the approver.", is_forbidden=True),
        Parameter("id_token_hint", "The chain determines the approver.", is_forbidden=True),
    ),
    errors=(
        InvalidScope,
        InvalidAuthorizationDetails,
        InvalidBindingMessage,
        UnauthorizedClient,
        ExpiredLoginHintToken,
        UnknownUserId,
        AccessDenied,
    ),
)

REDEMPTION_ENDPOINT = EndpointDeclaration(
    path=paths.REDEMPTION,
    handler=redemption.redeem_approval,
    summary="Redeem an approval, once",
    description="Only the requesting agent can redeem. Details that were not approved are rejected without effect.",
    parameters=index_by_name(
        Parameter(
            "token",
            "The approval token. The proof must be signed with the key that it is bound to.",
            is_required=True,
            format="jwt",
        ),
        _DETAILS,
        Parameter(
            "idempotency_key",
            "A retry with the same key returns the same receipt, even after the token expires.",
            is_required=True,
            format="display_text",
            max_length=128,
        ),
    ),
    errors=(InvalidGrant, InvalidAuthorizationDetails, AlreadyRedeemed),
    proof="required",
)
