"""A software WebAuthn authenticator. The broker verifies its responses as it does any other's."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from webauthn.helpers import bytes_to_base64url, encode_cbor

# Authenticator data flags (WebAuthn §6.1).
_USER_PRESENT = 0x01
_USER_VERIFIED = 0x04
_BACKUP_ELIGIBLE = 0x08
_HAS_CREDENTIAL = 0x40


@dataclass
class SoftwarePasskey:
    """Implements the WebAuthn client and authenticator for one ES256 credential.

    Change an attribute to produce a response that is invalid in one specific way.

    Attributes:
        credential_id: The credential's ID.
        key: The credential's private key.
        user_handle: The user handle in base64url. `create` sets it.
        user_present: The UP flag.
        user_verified: The UV flag.
        sign_count: The signature counter.
        counts: Whether `get` increments `sign_count`, as a security key does. A synced passkey leaves it at 0.
        rp_id: Overrides the relying party ID in the broker's options.
        client_data: Overrides members of the client data.
        backup_eligible: The BE flag, which a synced passkey sets.
    """

    credential_id: bytes = field(default_factory=lambda: secrets.token_bytes(32))
    key: ec.EllipticCurvePrivateKey = field(default_factory=lambda: ec.generate_private_key(ec.SECP256R1()))
    user_handle: str | None = None
    user_present: bool = True
    user_verified: bool = True
    sign_count: int = 0
    counts: bool = False
    rp_id: str | None = None
    client_data: Mapping[str, object] = field(default_factory=dict)
    backup_eligible: bool = False

    def create(self, options: Mapping[str, Any], origin: str) -> dict[str, Any]:
        """Registers the credential, as `navigator.credentials.create` does.

        Args:
            options: The creation options, in their JSON form.
            origin: The origin of the calling page.

        Returns:
            The registration response, in its JSON form.
        """
        self.user_handle = options["user"]["id"]
        aaguid = bytes(16)
        credential = (
            aaguid + len(self.credential_id).to_bytes(2) + self.credential_id + encode_cbor(self.build_cose_key())
        )
        authenticator_data = self._build_authenticator_data(options["rp"]["id"], _HAS_CREDENTIAL) + credential
        return self._build_credential(
            clientDataJSON=self._build_client_data("webauthn.create", options["challenge"], origin),
            attestationObject=encode_cbor({"fmt": "none", "attStmt": {}, "authData": authenticator_data}),
        )

    def get(self, options: Mapping[str, Any], origin: str) -> dict[str, Any]:
        """Signs a challenge, as `navigator.credentials.get` does.

        Args:
            options: The request options, in their JSON form.
            origin: The origin of the calling page.

        Returns:
            The authentication response, in its JSON form.
        """
        if self.counts:
            self.sign_count += 1
        authenticator_data = self._build_authenticator_data(options["rpId"])
        client_data = self._build_client_data("webauthn.get", options["challenge"], origin)
        signature = self.key.sign(authenticator_data + hashlib.sha256(client_data).digest(), ec.ECDSA(hashes.SHA256()))
        assertion = self._build_credential(
            clientDataJSON=client_data, authenticatorData=authenticator_data, signature=signature
        )
        assertion["response"]["userHandle"] = self.user_handle
        return assertion

    def build_cose_key(self) -> dict[int, int | bytes]:
        """Returns the public key as a COSE key (RFC 9053 §7.1.1): kty EC2, alg ES256, crv P-256, x and y."""
        point = self.key.public_key().public_numbers()
        return {1: 2, 3: -7, -1: 1, -2: point.x.to_bytes(32), -3: point.y.to_bytes(32)}

    def _build_authenticator_data(self, rp_id: str, flags: int = 0) -> bytes:
        if self.user_present:
            flags |= _USER_PRESENT
        if self.user_verified:
            flags |= _USER_VERIFIED
        if self.backup_eligible:
            flags |= _BACKUP_ELIGIBLE
        return hashlib.sha256((self.rp_id or rp_id).encode()).digest() + bytes([flags]) + self.sign_count.to_bytes(4)

    def _build_client_data(self, ceremony: str, challenge: str, origin: str) -> bytes:
        defaults = {"type": ceremony, "challenge": challenge, "origin": origin, "crossOrigin": False}
        return json.dumps({**defaults, **self.client_data}).encode()

    def _build_credential(self, **members: bytes) -> dict[str, Any]:
        credential_id = bytes_to_base64url(self.credential_id)
        response = {name: bytes_to_base64url(value) for name, value in members.items()}
        return {"id": credential_id, "rawId": credential_id, "type": "public-key", "response": response}
