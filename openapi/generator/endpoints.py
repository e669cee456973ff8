"""The operations' IDs and response schemas, and the descriptions of the endpoints that have no declaration."""

from typing import NamedTuple

from hopseal_broker.errors import OAuthError, TemporarilyUnavailable
from hopseal_broker.oauth import paths


class GetOperation(NamedTuple):
    operation_id: str
    summary: str
    description: str
    response_schema: str
    errors: tuple[type[OAuthError], ...] = ()


GET_OPERATIONS = {
    "/.well-known/oauth-authorization-server": GetOperation(
        "metadata",
        "Discover the endpoints",
        "RFC 8414. If the issuer has a path, this is also served with that path after the well-known name.",
        "Metadata",
    ),
    "/.well-known/openid-configuration": GetOperation(
        "openidMetadata", "Discover the endpoints, as an OpenID client", "The same document.", "Metadata"
    ),
    paths.JWKS: GetOperation(
        "keys",
        "Get the keys that verify hops and notices",
        "A key is listed before it signs, and until every token that it signed has expired.",
        "KeySet",
    ),
    paths.RECEIPT_JWKS: GetOperation(
        "receiptKeys",
        "Get the keys that verify receipts",
        "Retired keys are included, so verify nothing else with this set.",
        "KeySet",
    ),
    "/health/live": GetOperation(
        "live",
        "Check that the process needs no restart",
        "Fails if a background task has stopped. It does not check the database.",
        "Live",
        (TemporarilyUnavailable,),
    ),
    "/health/ready": GetOperation(
        "ready",
        "Check that the broker is serving",
        "Fails during shutdown, or if the broker could not write to its database within the last second.",
        "Ready",
        (TemporarilyUnavailable,),
    ),
}

# The operationId of each declared endpoint, and the keys of RESPONSE_SCHEMAS that it responds with.
POST_OPERATIONS = {
    paths.PUSHED_REQUEST: ("pushRequest", ["PushedRequest"]),
    paths.TOKEN: ("token", ["IssuedHop", "IssuedLease", "IssuedApproval"]),
    paths.BACKCHANNEL: ("ask", ["Asked"]),
    paths.REDEMPTION: ("redeem", ["Redeemed"]),
    paths.RECEIPTS: ("listReceipts", ["Receipts"]),
    paths.REVOCATION: ("revoke", ["Revoked"]),
    paths.INTROSPECTION: ("introspect", ["Introspection"]),
    paths.DIRECTORY: ("lookUp", ["DirectoryEntry"]),
    paths.FEED: ("followRevocations", ["Revocations"]),
    paths.APPROVAL_FEED: ("followApprovals", ["ApprovalStates"]),
}
