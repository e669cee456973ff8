"""Listing, rotating and withdrawing the broker's signing keys."""

import time
from collections.abc import Callable

from sqlalchemy import Connection

from hopseal.wire import jose
from hopseal.wire.tokens import Receipt
from hopseal_broker.admin.deployment import Deployment
from hopseal_broker.config import Config
from hopseal_broker.keys.encryption import Vault
from hopseal_broker.keys.signing_keys import SigningKeys
from hopseal_broker.store.audit import entries, reports
from hopseal_broker.store.models import SigningKey
from hopseal_broker.store.oauth import bulk_revocation, signing_keys


def list_keys(config: Config) -> list[reports.Report]:
    with Deployment(config, read_only=True).database.open_connection() as connection:
        return reports.list_signing_keys(connection, now=time.time())


def rotate_key(config: Config, *, actor: str | None) -> SigningKey:
    """Publishes the next signing key, unless one is already pending, and returns it."""
    deployment = Deployment(config)
    keys = _load_signing_keys(deployment)
    now = time.time()
    with deployment.begin_audited_transaction("key rotate", actor=actor) as connection:
        return signing_keys.rotate_keys(connection, keys.generate_key, days=0, now=now)[-1]


def replace_all_keys(config: Config, *, actor: str | None, on_withdrawn: Callable[[int], object]) -> None:
    """Withdraws every key and revokes every chain, then re-signs the stored receipts with a new key.

    `on_withdrawn` receives the number of revoked chains once the withdrawal is committed, since re-signing may be slow.
    """
    deployment = Deployment(config)
    keys = _load_signing_keys(deployment)
    now = time.time()
    with deployment.begin_audited_transaction("key rotate --now", actor=actor) as connection:
        keys.load(signing_keys.replace_all_keys(connection, keys.generate_key, now=now))
        revoked_chain_count = bulk_revocation.revoke_all_chains(connection, by=entries.OPERATOR, now=now)
    on_withdrawn(revoked_chain_count)

    cursor: str | None = ""
    while cursor is not None:
        # One transaction for each batch, so that a running broker is not blocked.
        with deployment.database.begin_transaction() as connection:
            cursor = renew_receipt_signatures(connection, keys, cursor=cursor)


def renew_receipt_signatures(connection: Connection, keys: SigningKeys, *, cursor: str) -> str | None:
    """Re-signs one batch of the receipts that a withdrawn key signed. Returns the next cursor, or None at the end."""
    trusted_key_ids = {jwk["kid"] for jwk in keys.get_receipt_jwks()["keys"]}

    def sign_receipt(receipt: str) -> str:
        if jose.parse_unverified_header(receipt).get("kid") in trusted_key_ids:
            return receipt
        return keys.sign(Receipt.typ, jose.parse_unverified_claims(receipt))

    return signing_keys.sign_receipt_batch(connection, sign_receipt, after=cursor)


def _load_signing_keys(deployment: Deployment) -> SigningKeys:
    """Decrypting the stored keys verifies the secret, so that no new key is encrypted under a wrong one."""
    config = deployment.config
    keys = SigningKeys(config.issuer, Vault(config.directory / config.secret_file))
    with deployment.database.begin_transaction() as connection:
        keys.load(signing_keys.ensure_signing_key(connection, keys.generate_key, now=time.time()))
    return keys
