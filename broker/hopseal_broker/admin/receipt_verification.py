"""Verifying a receipt with public keys only: the broker's signature, and the passkey's over the approved details."""

from urllib.parse import urlsplit

import webauthn
from webauthn.helpers import base64url_to_bytes

from hopseal.wire import jose, urls
from hopseal.wire.authorization_details import parse_stored_details
from hopseal.wire.jose import Claims, InvalidToken, KeySet
from hopseal.wire.tokens import Receipt
from hopseal_broker.approvals import checks
from hopseal_broker.errors import OAuthError
from hopseal_broker.rules import approvals

_REDEMPTION_MISMATCH = "has a jti or redeemed details that do not match the approval that the passkey signed"


def verify_receipt(jwt: str, keys: KeySet) -> tuple[Receipt, Claims]:
    """Returns the receipt and its claims. Raises InvalidToken for the first check that fails."""
    jose.require_type(jwt, Receipt.typ)
    claims = keys.verify(jwt)
    try:
        receipt = Receipt.from_claims(claims, jwt=jwt)
        _require_passkey_signature(claims)
        expected_nonce = approvals.build_nonce(
            claims["nonce"], claims.get("binding_message"), claims.get("wider_scope")
        )
        if claims["nonce"] != expected_nonce:
            raise InvalidToken("has a binding_message or wider_scope that the passkey did not sign")
        if claims["jti"] != receipt.id:
            raise InvalidToken(_REDEMPTION_MISMATCH)
        approved_details = parse_stored_details(claims["details"])
        if checks.validate_redemption_details(approved_details, receipt.details) != receipt.details:
            raise InvalidToken(_REDEMPTION_MISMATCH)
    except OAuthError:
        raise InvalidToken(_REDEMPTION_MISMATCH) from None
    except LookupError, TypeError, ValueError, AttributeError:
        raise InvalidToken("has a missing or malformed claim") from None
    return receipt, claims


def _require_passkey_signature(claims: Claims) -> None:
    assertion = claims["assertion"]
    issuer = claims["iss"]
    response = {
        "authenticatorData": assertion["authenticator_data"],
        "clientDataJSON": assertion["client_data_json"],
        "signature": assertion["signature"],
    }
    credential_id = assertion["credential_id"]
    challenge = approvals.compute_challenge(claims)
    origin = urls.get_origin(issuer)
    try:
        webauthn.verify_authentication_response(
            credential={"id": credential_id, "rawId": credential_id, "type": "public-key", "response": response},
            expected_challenge=challenge,
            expected_rp_id=urlsplit(issuer).hostname or "",
            expected_origin=origin,
            credential_public_key=base64url_to_bytes(assertion["public_key"]),
            credential_current_sign_count=0,
            require_user_verification=True,
        )
    except Exception:  # The parsers that py_webauthn uses raise many exception types.
        raise InvalidToken("has no user-verified passkey signature over its details, principal and path") from None
