"""The schemas of response bodies."""

from hopseal.wire import constants
from hopseal_broker.oauth.declarations import ERROR_REASONS
from hopseal_broker.oauth.endpoints import backchannel, metadata
from hopseal_broker.oauth.tokens.approval_token import APPROVAL_TYP
from hopseal_broker.rules.approvals import ApprovalState
from hopseal_broker.store.approvals import receipts
from hopseal_broker.store.oauth import pushed_requests, revocation_feed
from openapi.generator import token_schemas
from openapi.generator.details import BUDGET_ARRAY, DETAILS_ARRAY
from openapi.generator.examples import CALLEE, CONFIG, ID, JWT, PAYMENT, RANDOM, SCOPE
from openapi.generator.schema_builders import (
    Json,
    build_array,
    build_base64url,
    build_boolean,
    build_enum,
    build_jwt,
    build_object,
    build_seconds,
    build_string,
    build_url,
)


def _infer_metadata_schema(value: object) -> Json:
    if isinstance(value, bool):
        return build_boolean()
    if isinstance(value, str):
        return build_url()
    return build_array(build_string())


_METADATA = metadata.build_metadata(CONFIG)
_KEY_CONSTANTS = {"kty": "EC", "crv": "P-256", "alg": "ES256", "use": "sig"}
_KEY = {
    **{name: build_enum([value]) for name, value in _KEY_CONSTANTS.items()},
    "kid": build_base64url("The key's RFC 7638 thumbprint."),
    "x": build_base64url(""),
    "y": build_base64url(""),
}
_ID_TOKEN = build_jwt("If the originating request had the scope openid. It grants nothing.")
_CARD_PIN = build_base64url("If the callee's card is pinned: a digest that changes with the pin.")
_TOKEN_RESPONSE_EXAMPLE = {"access_token": JWT, "token_type": "DPoP", "expires_in": CONFIG.hop_seconds}

_REASON_DESCRIPTIONS = "; ".join(f"{reason}: {description}" for reason, description in ERROR_REASONS.items())

ERROR_SCHEMA = build_object(
    {
        "error": build_string("Each response lists its codes."),
        "error_description": build_string("The cause and the remediation, for a developer.", matching=r"[ !#-\[\]-~]+"),
        "reason?": build_enum(ERROR_REASONS, f"{_REASON_DESCRIPTIONS}."),
        "approval_state?": build_enum(ApprovalState, "When an approval's state is the cause."),
        "earlier_state?": build_enum(ApprovalState, "With request_key_reused: the state of the key's approval."),
        "earlier_details?": build_string("With request_key_reused on the same path: that approval's details."),
        "receipt?": build_jwt("With already_redeemed: the receipt of the earlier redemption."),
    },
    "An OAuth error (RFC 6749, section 5.2).",
)
RESPONSE_SCHEMAS = {
    "Metadata": build_object(
        {name: _infer_metadata_schema(value) for name, value in _METADATA.items()}, examples=[_METADATA]
    ),
    "KeySet": build_object(
        {"keys": build_array(build_object(_KEY), minItems=1)},
        examples=[{"keys": [_KEY_CONSTANTS | dict.fromkeys(("kid", "x", "y"), RANDOM)]}],
    ),
    "Live": build_object({"status": build_enum(["live"])}, examples=[{"status": "live"}]),
    "Ready": build_object({"status": build_enum(["ready"])}, examples=[{"status": "ready"}]),
    "PushedRequest": build_object(
        {"request_uri": build_string("For the authorization endpoint. Single-use."), "expires_in": build_seconds()},
        examples=[
            {
                "request_uri": f"urn:ietf:params:oauth:request_uri:{RANDOM}",
                "expires_in": pushed_requests.LIFETIME_SECONDS,
            }
        ],
    ),
    "IssuedHop": build_object(
        {
            "access_token": build_jwt("A hop, bound to the proof's key. The schema Hop has its claims."),
            "token_type": build_enum(["DPoP", "Bearer"], "Bearer only for a callee that the config says accepts it."),
            "expires_in": build_seconds(),
            "scope": token_schemas.SCOPES,
            "card_pin?": _CARD_PIN,
            "refresh_token?": build_jwt("When a chain starts: a lease on all of it. Revoking this ends the chain."),
            "authorization_details?": BUDGET_ARRAY,
            "id_token?": _ID_TOKEN,
            "issued_token_type?": build_enum([constants.ACCESS_TOKEN], "In a token exchange."),
        },
        examples=[_TOKEN_RESPONSE_EXAMPLE | {"scope": SCOPE}],
    ),
    "IssuedLease": build_object(
        {
            "access_token": build_jwt("A lease, to be sent as refresh_token or login_hint_token."),
            "token_type": build_enum(["N_A"]),
            "expires_in": build_seconds(),
            "scope": token_schemas.SCOPES,
            "issued_token_type": build_enum([constants.REFRESH_TOKEN]),
        },
        examples=[
            _TOKEN_RESPONSE_EXAMPLE
            | {"token_type": "N_A", "scope": SCOPE, "issued_token_type": constants.REFRESH_TOKEN}
        ],
    ),
    "IssuedApproval": build_object(
        {
            "access_token": build_jwt(f"An approval token (typ {APPROVAL_TYP}), bound to the proof's key. Redeem it."),
            "token_type": build_enum(["DPoP"]),
            "expires_in": build_seconds(),
            "authorization_details": DETAILS_ARRAY,
            "id_token?": _ID_TOKEN,
        },
        examples=[_TOKEN_RESPONSE_EXAMPLE | {"authorization_details": [PAYMENT]}],
    ),
    "Asked": build_object(
        {
            "auth_req_id": build_base64url("For the CIBA grant. It yields one approval token."),
            "expires_in": build_seconds(),
            "interval": build_seconds("Between polls."),
            "notice": build_jwt(
                "To pass up the chain while the approval is pending. The schema Notice has its claims."
            ),
            "approval_state": build_enum(ApprovalState, "pending, unless the request_key named an earlier approval."),
        },
        examples=[
            {
                "auth_req_id": RANDOM,
                "expires_in": CONFIG.approval_seconds,
                "interval": backchannel.POLL_INTERVAL,
                "notice": JWT,
                "approval_state": ApprovalState.PENDING,
            }
        ],
    ),
    "Redeemed": build_object(
        {
            "receipt": build_jwt("The schema Receipt has its claims."),
            "secrets?": {
                "type": "object",
                "description": "Until the approval token expires. A private input's values by name; or an account's "
                "access_token, token_type, scope, any expires_in, and members such as instance_url.",
            },
        },
        examples=[{"receipt": JWT}],
    ),
    "Receipts": build_object(
        {
            "receipts": build_array(
                build_jwt("The schema Receipt has its claims."), "In order of redemption.", maxItems=receipts.PAGE_SIZE
            ),
            "cursor": build_string("Opaque. For the next page, or to get only later redemptions."),
            "more": build_boolean("Whether there is another page."),
        },
        examples=[{"receipts": [JWT], "cursor": "1799000060000000", "more": False}],
    ),
    "Revoked": build_object({}, examples=[{}]),
    "Introspection": build_object(
        {
            "active": build_boolean("When false, it is the only member."),
            "token_type?": build_enum(["DPoP", "Bearer", "N_A"], "N_A for a lease."),
            **{f"{name}?": schema for name, schema in token_schemas.HOP_CLAIMS.items()},
            "aud?": build_url("A hop's callee. For a lease or an approval token, the issuer."),
            "approval_id?": token_schemas.APPROVAL_ID,
            "authorization_details?": DETAILS_ARRAY,
        },
        examples=[{"active": True, "token_type": "DPoP", "sub": "corp|248289761001", "aud": CALLEE, "txn": ID}],
    ),
    "DirectoryEntry": build_object(
        {
            "agent_id": token_schemas.AGENT_ID,
            "url": build_url("Tokens for it go only to this URL, and to those below it."),
            "keys": build_array(
                build_object(
                    {
                        "kty": build_string(),
                        "kid": build_string(),
                        **{f"{name}?": build_string() for name in ("crv", "x", "y", "n", "e")},
                    }
                ),
                "Public JWKs. Verify its card and its artifact signatures with these alone.",
            ),
            "signed_card": build_boolean(
                "False if the operator marked it unsigned: then expect no signature and no seal."
            ),
            "pin?": {"type": "object", "description": "The pinned A2A card, as a signature covers it."},
            "card_pin?": _CARD_PIN,
        },
        examples=[
            {
                "agent_id": "payments",
                "url": CALLEE,
                "keys": [{"kty": "EC", "crv": "P-256", **dict.fromkeys(("kid", "x", "y"), RANDOM)}],
                "signed_card": True,
            }
        ],
    ),
    "Revocations": build_object(
        {
            "revoked": build_array(
                build_object({"jti": build_string(), "exp": build_seconds()}),
                "Revoked hops to the caller, in order. Expired ones too, as a task may have outlasted its hop.",
                maxItems=revocation_feed.PAGE_SIZE,
            ),
            "cursor": build_string("Opaque. For the next request."),
            "more": build_boolean("Whether there is another page."),
            "keys": build_string("Each kid in jwks_uri, space-separated. When it changes, fetch jwks_uri again."),
        },
        examples=[{"revoked": [{"jti": ID, "exp": 1799000120}], "cursor": f"7.{ID}", "more": False, "keys": RANDOM}],
    ),
}
