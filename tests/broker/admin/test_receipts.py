"""`hopseal receipt verify`."""

import pytest
from webauthn.helpers import encode_cbor

from hopseal.wire.jose import InvalidToken, KeySet, PublicKey
from hopseal_broker.admin import receipt_verification
from hopseal_broker.rules.approvals import compute_challenge
from tests.support.oauth_client import assert_success
from tests.support.processes import run_broker_command, run_cli
from tests.support.sample_config import PAYMENT
from tests.support.signing import decode_claims, encode


@pytest.fixture
async def receipt(oauth, alice):
    token = await oauth.get_approval_token(alice, binding_message="Order 7")
    return assert_success(await oauth.redeem(token))["receipt"]


async def test_receipt_verifies_with_public_keys_only(oauth, broker, receipt, tmp_path_factory):
    auditor_directory = tmp_path_factory.mktemp("auditor")
    (auditor_directory / "keys.json").write_bytes((await oauth.get(f"{broker.issuer}/receipt-jwks")).content)
    (auditor_directory / "receipt.jwt").write_text(f"{receipt}\r\n", encoding="utf-8-sig")
    header, _, signature = receipt.split(".")
    (auditor_directory / "changed.jwt").write_text(
        f"{header}.{encode(decode_claims(receipt) | {'sub': 'corp|bob'})}.{signature}"
    )
    async with broker.stopped():
        output = run_cli("receipt", "verify", "receipt.jwt", "--jwks", "keys.json", cwd=auditor_directory).stdout
        assert "412.50 EUR to 'Hotel Lisboa'" in output
        assert "app → travel → booking → payments" in output
        assert (
            "signature"
            in run_cli(
                "receipt", "verify", "changed.jwt", "--jwks", "keys.json", cwd=auditor_directory, status=1
            ).stderr
        )
        assert (
            await run_broker_command(broker, "receipt", "verify", auditor_directory / "receipt.jwt")
        ).stdout == output


async def test_broker_cannot_change_what_the_passkey_signed(broker, receipt):
    keys = broker.broker.keys
    claims = decode_claims(receipt)
    public_keys = KeySet(map(PublicKey, keys.get_receipt_jwks()["keys"]))
    larger_amount = PAYMENT | {"amount": "4125.00"}
    other_payee = PAYMENT | {"payee": {"id": "X", "name": "Hotel Lisboa"}}
    for change, expected in [
        ({"details": larger_amount, "redeemed": larger_amount}, "passkey signature"),
        ({"details": other_payee, "redeemed": other_payee}, "passkey signature"),
        ({"path": ["app", "payments"]}, "passkey signature"),
        ({"sub": "corp|bob"}, "passkey signature"),
        ({"txn": "another"}, "passkey signature"),
        ({"iss": "https://other.test"}, "passkey signature"),
        ({"redeemed": larger_amount}, "jti or redeemed details"),
        ({"redeemed": other_payee}, "jti or redeemed details"),
        ({"redeemed": PAYMENT | {"description": "Added"}}, "jti or redeemed details"),
        ({"jti": "another"}, "jti or redeemed details"),
        ({"binding_message": "Order 8"}, "binding_message"),
        ({"assertion": None}, "malformed"),
    ]:
        with pytest.raises(InvalidToken, match=expected):
            receipt_verification.verify_receipt(keys.sign("receipt+jwt", claims | change), public_keys)
    assert receipt_verification.verify_receipt(keys.sign("receipt+jwt", claims), public_keys)[0].amount == "412.50"


async def test_receipt_signed_by_another_users_passkey_is_rejected(oauth, broker, alice, receipt, tmp_path):
    bob = await broker.person("bob")
    claims = decode_claims(receipt)
    options = {"rpId": "localhost", "challenge": encode(compute_challenge(claims))}
    signed = bob.passkey.get(options, bob.origin)["response"]
    claims["assertion"] |= {
        "public_key": encode(encode_cbor(bob.passkey.build_cose_key())),
        "authenticator_data": signed["authenticatorData"],
        "client_data_json": signed["clientDataJSON"],
        "signature": signed["signature"],
    }
    forged = tmp_path / "forged.jwt"
    forged.write_text(broker.broker.keys.sign("receipt+jwt", claims))
    assert "another passkey" in (await run_broker_command(broker, "receipt", "verify", forged, status=1)).stderr

    (alice_fingerprint,) = (await alice.open("/account")).find_values("data-fingerprint")
    jwks_file = tmp_path / "keys.json"
    jwks_file.write_bytes((await oauth.get(f"{broker.issuer}/receipt-jwks")).content)
    assert "Only the broker attests" in run_cli("receipt", "verify", forged, "--jwks", jwks_file).stderr
    assert (
        "another passkey"
        in run_cli("receipt", "verify", forged, "--jwks", jwks_file, f"--passkey={alice_fingerprint}", status=1).stderr
    )
    forged.write_text(receipt)
    assert (
        alice_fingerprint
        in run_cli("receipt", "verify", forged, "--jwks", jwks_file, f"--passkey={alice_fingerprint}").stdout
    )
