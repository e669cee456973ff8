"""The schemas of the data that agents exchange. Each entry of STANDALONE_SCHEMAS is a file in schemas/."""

from hopseal.errors import NotApproved
from hopseal.wire import constants, jose
from hopseal.wire.tokens import Hop, Notice, Receipt
from hopseal_broker.rules.authorization_request import SHA256_PATTERN
from hopseal_broker.rules.downscoping import MAX_PATH
from hopseal_broker.rules.policy import ID_PATTERN
from openapi.generator import details
from openapi.generator.schema_builders import (
    build_array,
    build_base64url,
    build_boolean,
    build_enum,
    build_jwt,
    build_object,
    build_reference,
    build_seconds,
    build_string,
    build_url,
)

AGENT_ID = build_string("An agent's ID.", matching=ID_PATTERN)
ISSUER = build_url("The broker's issuer.")
PRINCIPAL = build_string(
    "The chain's principal: local|NAME, PROVIDER|SUBJECT or agent|ID.", pattern=rf"^{ID_PATTERN}\|"
)
CHAIN_ID = build_string("The chain's ID.")
APPROVAL_ID = build_string("The approval's ID.")
SCOPES = build_string("Space-separated scopes. May be empty.")
KEY_BINDING = build_object(
    {"jkt": build_string("The RFC 7638 thumbprint of the holder's DPoP key.", matching=SHA256_PATTERN)}
)
_INTERRUPTED_STATE = build_enum(
    [constants.USER_CONSENT_REQUIRED, constants.AUTH_REQUIRED], "The kind of input that the user must give."
)

HOP_CLAIMS = {
    "iss": ISSUER,
    "sub": PRINCIPAL,
    "aud": build_url("The callee's registered URL. Compare it exactly."),
    "client_id": AGENT_ID | {"description": "The holder, which is also the outermost actor."},
    "act": build_reference("Actor"),
    "txn": CHAIN_ID,
    "txn_exp": build_seconds("When the chain ends."),
    "scope": SCOPES,
    "cnf": KEY_BINDING,
    "jti": build_string("The token's ID. The revocation feed names a hop by it."),
    "iat": build_seconds(),
    "exp": build_seconds(),
}
_NOTICE_CLAIMS = {
    "iss": ISSUER,
    "txn": CHAIN_ID,
    "approval_id": APPROVAL_ID,
    "state": _INTERRUPTED_STATE,
    "asker": AGENT_ID,
    "url": build_url("The approval's page at the broker."),
    "exp": build_seconds("When the approval expires."),
}
_ASSERTION = {
    "credential_id": build_base64url("The passkey's ID."),
    "public_key": build_base64url("The passkey's public key, as a COSE key."),
    "authenticator_data": build_base64url("WebAuthn's authenticatorData."),
    "client_data_json": build_base64url("WebAuthn's clientDataJSON."),
    "signature": build_base64url("Over the authenticator data, then the SHA-256 of the client data."),
}
_RECEIPT_CLAIMS = {
    "iss": ISSUER,
    "jti": APPROVAL_ID,
    "iat": build_seconds("When it was redeemed."),
    "nonce": build_string("Random. With a binding_message, it ends in a dot and that message's SHA-256 in base64url."),
    "approval_id": APPROVAL_ID,
    "sub": PRINCIPAL,
    "txn": CHAIN_ID,
    "path": build_array(
        AGENT_ID,
        "From the originating client to the requesting agent.",
        minItems=1,
        maxItems=MAX_PATH,
        uniqueItems=True,
    ),
    "details": build_reference("AuthorizationDetails", "As the user approved them."),
    "redeemed": build_reference("AuthorizationDetails", "As the requesting agent redeemed them."),
    "assertion": build_object(_ASSERTION, "The WebAuthn assertion, with each member in base64url."),
    "wider_scope?": build_string(
        "The wider account scope that the page displayed. The nonce then ends in ~ and its SHA-256."
    ),
    "binding_message?": build_string("The requesting agent's message, as the page displayed it."),
}

STANDALONE_SCHEMAS = {
    "StatusMetadata": build_object(
        {
            "state?": _INTERRUPTED_STATE,
            "notices?": build_array(
                build_jwt(), "A notice for each pending approval, at this task or below it.", minItems=1
            ),
            "receipts?": build_array(
                build_jwt(), "In an ended task: a receipt for each redemption, at it or below.", minItems=1
            ),
            "reason?": build_enum(NotApproved.REASONS, "In a task that ended without the approval that it needed."),
        },
        f"A task's status.message.metadata, under the key {constants.CONSENT_EXTENSION}.",
        minProperties=1,
        dependentRequired={"state": ["notices"], "notices": ["state"]},
        dependentSchemas={"notices": {"properties": {"receipts": False, "reason": False}}},
    ),
    "CardParams": build_object(
        {
            "issuer": ISSUER,
            "resource": build_url("The agent's registered URL, which is the aud of a hop to it."),
            "dpop_algs": build_array(build_enum(jose.ALGORITHMS), "What a DPoP proof may be signed with.", minItems=1),
            "resumes?": build_boolean("The agent continues its tasks after a restart. Absent means false."),
        },
        f"The params of the extension {constants.CONSENT_EXTENSION} in an agent's card.",
    ),
    "Hop": build_object(
        {"cnf?" if name == "cnf" else name: schema for name, schema in HOP_CLAIMS.items()},
        f"The claims of a hop, a JWT with typ {Hop.typ} (RFC 9068). Only a hop to a Bearer audience lacks cnf.",
    ),
    "Actor": build_object(
        {"sub": AGENT_ID, "act?": build_reference("Actor")}, "An actor, with its own caller inside (RFC 8693)."
    ),
    "Notice": build_object(_NOTICE_CLAIMS, f"The claims of a notice, a JWT with typ {Notice.typ}. It grants nothing."),
    "Receipt": build_object(
        _RECEIPT_CLAIMS, f"The claims of a receipt, a JWT with typ {Receipt.typ}. It never expires."
    ),
    "AuthorizationDetails": details.SCHEMA,
}
