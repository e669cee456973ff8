"""WebAuthn options and response verification (WebAuthn Level 3, §7.1 and §7.2)."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import webauthn
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from webauthn import helpers
from webauthn.helpers import base64url_to_bytes, bytes_to_base64url
from webauthn.helpers.cose import COSEAlgorithmIdentifier as Algorithm
from webauthn.helpers.exceptions import WebAuthnException
from webauthn.helpers.structs import (
    AttestationConveyancePreference,
    AuthenticatorSelectionCriteria,
    CredentialDeviceType,
    PublicKeyCredentialDescriptor,
    ResidentKeyRequirement,
    UserVerificationRequirement,
)

from hopseal.wire import urls
from hopseal_broker.broker import Broker
from hopseal_broker.config import Config
from hopseal_broker.errors import OAuthError, PageError
from hopseal_broker.pages.rendering import filters
from hopseal_broker.store.models import Passkey, User
from hopseal_broker.store.users import passkeys
from hopseal_broker.store.users.passkeys import Assertion

Options = dict[str, Any]

ALGORITHMS = [Algorithm.ECDSA_SHA_256, Algorithm.EDDSA, Algorithm.RSASSA_PKCS1_v1_5_SHA_256]
PROMPT_TIMEOUT_MILLISECONDS = 240_000
MAX_CREDENTIAL_ID_BYTES = 1023
MAX_CREDENTIAL_BYTES = 8 * 1024  # A receipt embeds the assertion, and must fit the token size limit.


def build_creation_options(config: Config, user: User, challenge: bytes, passkey_ids: Sequence[str] = ()) -> Options:
    name = filters.format_user_name(user, config)
    options = webauthn.generate_registration_options(
        rp_id=config.host,
        rp_name="Hopseal",
        user_id=base64url_to_bytes(user.handle),
        user_name=user.email or name,
        user_display_name=name,
        challenge=challenge,
        timeout=PROMPT_TIMEOUT_MILLISECONDS,
        attestation=AttestationConveyancePreference.NONE,
        authenticator_selection=AuthenticatorSelectionCriteria(
            resident_key=ResidentKeyRequirement.REQUIRED, user_verification=UserVerificationRequirement.REQUIRED
        ),
        # An authenticator that holds one of these passkeys would otherwise overwrite it.
        exclude_credentials=_build_descriptors(passkey_ids),
        supported_pub_key_algs=ALGORITHMS,
    )
    return helpers.options_to_json_dict(options)


def build_request_options(config: Config, challenge: bytes, passkey_ids: Sequence[str] = ()) -> Options:
    """With no `passkey_ids`, the browser offers every discoverable passkey that it holds for the broker."""
    options = webauthn.generate_authentication_options(
        rp_id=config.host,
        challenge=challenge,
        timeout=PROMPT_TIMEOUT_MILLISECONDS,
        allow_credentials=_build_descriptors(passkey_ids),
        user_verification=UserVerificationRequirement.REQUIRED,
    )
    return helpers.options_to_json_dict(options)


def _build_descriptors(passkey_ids: Sequence[str]) -> list[PublicKeyCredentialDescriptor]:
    return [PublicKeyCredentialDescriptor(id=base64url_to_bytes(passkey_id)) for passkey_id in passkey_ids]


def verify_registration(
    config: Config, credential_json: str, *, challenge: bytes, principal: str, now: float
) -> Passkey:
    with _translate_webauthn_errors():
        credential = helpers.parse_registration_credential_json(_check_credential_size(credential_json))
        _require_top_level_context(credential.response.client_data_json)
        verified = webauthn.verify_registration_response(
            credential=credential,
            expected_challenge=challenge,
            expected_rp_id=config.host,
            expected_origin=urls.get_origin(config.issuer),
            require_user_verification=True,
            supported_pub_key_algs=ALGORITHMS,
        )
        _require_valid_key(verified.credential_public_key)
    if verified.credential_id != credential.raw_id or len(credential.raw_id) > MAX_CREDENTIAL_ID_BYTES:
        raise _build_passkey_error("its credential ID is too long, or is not the one that it attested")
    return Passkey(
        id=bytes_to_base64url(verified.credential_id),
        principal=principal,
        public_key=bytes_to_base64url(verified.credential_public_key),
        sign_count=verified.sign_count,
        backup_eligible=verified.credential_device_type == CredentialDeviceType.MULTI_DEVICE,
        created_at=int(now),
    )


async def verify_assertion(
    broker: Broker, credential_json: str, *, challenge: bytes, principal: str | None
) -> Assertion:
    """Verifies an assertion by a passkey of `principal`, which is None at sign-in to accept any user's passkey."""
    with _translate_webauthn_errors():
        credential = helpers.parse_authentication_credential_json(_check_credential_size(credential_json))
    response = credential.response
    passkey_with_owner = await broker.store.read(
        passkeys.find_passkey_with_owner, bytes_to_base64url(credential.raw_id)
    )
    if passkey_with_owner is None or principal not in (None, passkey_with_owner[0].principal):
        raise _build_passkey_error("it is not registered here" if principal is None else "it is not one of yours")
    passkey, owner = passkey_with_owner
    # §7.2 step 6: an authenticator may omit the user handle only if the user was identified before the ceremony.
    if (response.user_handle or principal is None) and response.user_handle != base64url_to_bytes(owner.handle):
        raise _build_passkey_error("its user handle is not its owner's")
    with _translate_webauthn_errors():
        _require_top_level_context(response.client_data_json)
        verified = webauthn.verify_authentication_response(
            credential=credential,
            expected_challenge=challenge,
            expected_rp_id=broker.config.host,
            expected_origin=urls.get_origin(broker.config.issuer),
            credential_public_key=base64url_to_bytes(passkey.public_key),
            credential_current_sign_count=0,  # The store compares the counter, in the update that writes it.
            require_user_verification=True,
        )
    evidence = {
        "credential_id": passkey.id,
        "public_key": passkey.public_key,
        "authenticator_data": bytes_to_base64url(response.authenticator_data),
        "client_data_json": bytes_to_base64url(response.client_data_json),
        "signature": bytes_to_base64url(response.signature),
    }
    backup_eligible = verified.credential_device_type == CredentialDeviceType.MULTI_DEVICE
    return Assertion(passkey.principal, passkey.id, verified.new_sign_count, evidence, backup_eligible)


def _check_credential_size(credential_json: str) -> str:
    if len(credential_json.encode()) > MAX_CREDENTIAL_BYTES:
        raise _build_passkey_error(f"its answer is over {MAX_CREDENTIAL_BYTES} bytes")
    return credential_json


def _require_top_level_context(client_data_json: bytes) -> None:
    client_data = json.loads(client_data_json)
    if client_data.get("crossOrigin", False) is not False or "topOrigin" in client_data:
        raise _build_passkey_error("it was used in a frame on another site")


def _require_valid_key(cose_key: bytes) -> None:
    """Rejects a weak or unusable key. Registration verifies no signature, so nothing else would detect one."""
    decoded = helpers.decode_credential_public_key(cose_key)
    match decoded.alg, helpers.decoded_public_key_to_cryptography(decoded):
        case Algorithm.ECDSA_SHA_256, ec.EllipticCurvePublicKey(curve=ec.SECP256R1()):
            return
        case Algorithm.EDDSA, ed25519.Ed25519PublicKey():
            return
        case Algorithm.RSASSA_PKCS1_v1_5_SHA_256, rsa.RSAPublicKey(key_size=bits) if bits >= 2048:
            return
    raise _build_passkey_error("its key is too weak, or does not fit its algorithm")


@contextmanager
def _translate_webauthn_errors() -> Iterator[None]:
    try:
        yield
    except OAuthError:
        raise
    except WebAuthnException as error:
        reason = str(error).partition(". See __cause__")[0][:160]  # It may contain request input.
        raise _build_passkey_error(ascii(reason)[1:-1]) from None
    except Exception:
        # Malformed JSON, CBOR and keys surface from the parsers below py_webauthn as errors of many types.
        raise _build_passkey_error("its answer is malformed") from None


def _build_passkey_error(reason: str) -> OAuthError:
    return PageError("passkey_refused", f"The passkey was refused: {reason}.")
