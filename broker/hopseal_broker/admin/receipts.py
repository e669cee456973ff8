"""Verifying a receipt file against a saved JWKS or the broker's database."""

from dataclasses import dataclass
from pathlib import Path

from hopseal.wire.jose import Claims, InvalidToken, KeySet, PublicKey, compute_digest
from hopseal.wire.tokens import Receipt
from hopseal_broker import config
from hopseal_broker.admin.deployment import Deployment
from hopseal_broker.admin.receipt_verification import verify_receipt
from hopseal_broker.errors import OperatorError
from hopseal_broker.store.oauth import signing_keys
from hopseal_broker.store.users import passkeys


@dataclass(frozen=True, slots=True)
class VerifiedReceipt:
    receipt: Receipt
    claims: Claims
    passkey_fingerprint: str
    is_passkey_owner_verified: bool  # False if only the receipt's own claims link the passkey to the user.


def verify_receipt_file(
    file: Path, *, jwks_file: Path | None, config_file: Path, expected_fingerprint: str | None
) -> VerifiedReceipt:
    """Verifies the receipt in `file`. Without `jwks_file`, the keys come from the database of `config_file`."""
    jwt = config.read_text(file).strip()
    deployment = None
    if jwks_file:
        keys = config.load_key_set(jwks_file)
    elif config_file.exists():
        deployment = Deployment(config.load(config_file), read_only=True)
        with deployment.database.open_connection() as connection:
            keys = KeySet(PublicKey(key.jwk) for key in signing_keys.list_signing_keys(connection))
    else:
        raise OperatorError("The broker's public keys are required. Save its /receipt-jwks, and pass --jwks FILE.")
    try:
        receipt, claims = verify_receipt(jwt, keys)
    except InvalidToken as error:
        raise OperatorError(f"{file} is not a valid receipt. {error.describe('receipt')}") from None

    fingerprint = compute_digest(claims["assertion"]["public_key"])
    is_users_passkey = None  # Unknown without an expected fingerprint or a stored passkey.
    if expected_fingerprint:
        is_users_passkey = fingerprint == expected_fingerprint
    elif deployment:
        with deployment.database.open_connection() as connection:
            passkey_with_owner = passkeys.find_passkey_with_owner(connection, claims["assertion"]["credential_id"])
        if passkey_with_owner:
            passkey = passkey_with_owner[0]
            has_same_key = compute_digest(passkey.public_key) == fingerprint
            is_users_passkey = has_same_key and passkey.principal == receipt.principal
    if is_users_passkey is False:
        raise OperatorError(f"{file} is not a valid receipt: it is signed by another passkey than the user's.")
    return VerifiedReceipt(receipt, claims, fingerprint, is_passkey_owner_verified=bool(is_users_passkey))
