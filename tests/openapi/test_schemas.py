"""Issued tokens, cards and task statuses match the extension's schemas."""

import asyncio
import hashlib
import json
import re
from dataclasses import dataclass

import httpx
import pytest
import rfc8785
from a2a.types import GetTaskRequest
from google.protobuf.json_format import MessageToDict
from hypothesis import given, settings
from hypothesis import strategies as st
from webauthn import helpers

from hopseal.wire import authorization_details, money
from hopseal.wire.constants import CONSENT_EXTENSION
from openapi.generator.details import build_type_schema
from openapi.generator.files import OUTPUT_DIRECTORY
from tests.openapi.contract import SCHEMAS, create_validator
from tests.support.a2a_harness import A2AHarness, wait_for_notices
from tests.support.oauth_client import assert_success
from tests.support.sample_config import PAYMENT
from tests.support.signing import decode, decode_claims, decode_header, encode

SPECIFICATION = (OUTPUT_DIRECTORY / "consent-extension.md").read_text(encoding="utf-8")


def check_token(token, file_name):
    create_validator(file_name).validate(decode_claims(token))
    assert f"typ {decode_header(token)['typ']}" in SCHEMAS[file_name]["description"]


def validate_status_metadata(task):
    message = MessageToDict(task.status)["message"]
    metadata = message["metadata"][CONSENT_EXTENSION]
    create_validator("status-metadata.json").validate(metadata)
    assert CONSENT_EXTENSION in message["extensions"]
    for name, file_name in (("notices", "notice.json"), ("receipts", "receipt.json")):
        for token in metadata.get(name, ()):
            check_token(token, file_name)
    return metadata


async def test_hops_match_the_schema(oauth):
    chain = await oauth.create_chain()
    for audience in ("travel", "booking", "payments"):
        check_token(chain[audience], "hop.json")
    assert not create_validator("hop.json").is_valid(decode_claims(chain["travel"]) | {"cnf": {}})


async def test_a_receipt_can_be_checked_by_the_specifications_steps(oauth, alice):
    receipt = assert_success(await oauth.redeem(await oauth.get_approval_token(alice, binding_message="Room 12")))[
        "receipt"
    ]
    check_token(receipt, "receipt.json")
    claims = decode_claims(receipt)
    assertion = {name: decode(value) for name, value in claims["assertion"].items()}
    signed_claim_names = re.search(r"RFC 8785 form of\s+`\{(.+?)\}`", SPECIFICATION)[1].split(", ")
    challenge = hashlib.sha256(rfc8785.dumps({name: claims[name] for name in signed_claim_names})).digest()
    assert json.loads(assertion["client_data_json"])["challenge"] == encode(challenge)
    assert claims["nonce"].endswith("." + encode(hashlib.sha256(b"Room 12").digest()))
    key = helpers.decode_credential_public_key(assertion["public_key"])
    helpers.verify_signature(
        public_key=helpers.decoded_public_key_to_cryptography(key),
        signature_alg=key.alg,
        signature=assertion["signature"],
        data=assertion["authenticator_data"] + hashlib.sha256(assertion["client_data_json"]).digest(),
    )


@pytest.mark.parametrize(("decision", "member"), [("approve", "receipts"), ("deny", "reason")])
async def test_relayed_task_statuses_match_the_schema(broker, provider, alice, decision, member):
    a2a_harness = A2AHarness(broker, provider)
    await a2a_harness.serve_chain()
    task = await a2a_harness.send("travel")
    (notice,) = await wait_for_notices(task)
    async with a2a_harness.open_stock_client("travel") as client:
        paused_task = await client.get_task(GetTaskRequest(id=task.task_id))
    assert validate_status_metadata(paused_task).keys() == {"state", "notices"}
    await getattr(alice, decision)(notice.url)
    await asyncio.gather(task.result(), return_exceptions=True)
    assert validate_status_metadata(task.task).keys() == {member}


async def test_card_params_match_the_schema(broker, provider):
    await A2AHarness(broker, provider).serve_agent("payments", None)
    async with httpx.AsyncClient() as http:
        card = assert_success(await http.get(f"{broker.url('payments')}/.well-known/agent-card.json"))
    (extension,) = [entry for entry in card["capabilities"]["extensions"] if entry["uri"] == CONSENT_EXTENSION]
    create_validator("card-params.json").validate(extension["params"])


def test_the_details_schema_has_exactly_the_types_in_the_code():
    documented = [entry["properties"]["type"]["const"] for entry in SCHEMAS["authorization-details.json"]["oneOf"]]
    assert sorted(documented) == sorted(authorization_details.TYPES)


def is_schema_consistent_with_parser(wire):
    try:
        authorization_details.parse_details(wire)
    except ValueError:
        return not create_validator("authorization-details.json").is_valid(wire)
    return create_validator("authorization-details.json").is_valid(wire)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(
    st.from_regex(r"-?[0-2]{0,15}(\.[0-2]{0,5})?", fullmatch=True),
    st.sampled_from(["XAU", "eur", *{exponent: code for code, exponent in money.EXPONENTS.items()}.values()]),
)
def test_the_schema_and_the_code_agree_on_amounts(amount, currency):
    assert is_schema_consistent_with_parser(PAYMENT | {"amount": amount, "currency": currency})


@pytest.mark.parametrize(
    "value", ["", "a\tb", "a  b", " a", "é", 1, *("a" * n for n in (100, 101, 128, 129, 300, 301))]
)
def test_the_schema_and_the_code_agree_on_text(value):
    for change in ({"description": value}, {"unknown": value}):
        assert is_schema_consistent_with_parser(PAYMENT | change)
    for name in ("id", "name", "unknown"):
        assert is_schema_consistent_with_parser(PAYMENT | {"payee": PAYMENT["payee"] | {name: value}})


@pytest.mark.parametrize(
    "build_details",
    [
        lambda text: {"type": "action", "name": text},
        lambda text: {"type": "action", "name": "Delete", "params": {text: "value"}},
        lambda text: {"type": "action", "name": "Delete", "params": {"name": text}},
        lambda text: {"type": "scope", "scope": text},
        lambda text: {"type": "private_input", "fields": [{"name": text, "label": "Seat"}]},
        lambda text: {"type": "private_input", "fields": [{"name": "seat", "label": text}]},
        lambda text: {"type": "account", "connection": text, "scope": "read"},
        lambda text: {"type": "account", "connection": "mail", "scope": text},
    ],
)
def test_schema_and_parser_agree_on_length_limits(build_details):
    for limit in (64, 100, 1000, 3000):
        assert is_schema_consistent_with_parser(build_details("a" * limit))
        assert is_schema_consistent_with_parser(build_details("a" * (limit + 1)))


def test_schema_of_a_new_type_is_derived_from_its_class():
    @dataclass(frozen=True)
    class Signature:
        """A request to sign a document."""

        title: str
        is_final: bool = False

    schema = build_type_schema("signature", Signature)
    assert schema["description"] == "A request to sign a document."
    assert schema["required"] == ["type", "title"]
    assert schema["properties"]["title"]["type"] == "string"
    assert schema["properties"]["is_final"] == {"type": "boolean"}


def test_the_specification_links_every_schema_and_its_examples_fit_them():
    assert set(re.findall(r"\(schemas/(.+?)\)", SPECIFICATION)) == SCHEMAS.keys()
    card, status = map(json.loads, re.findall(r"```json\n(.+?)```", SPECIFICATION, re.DOTALL))
    create_validator("card-params.json").validate(card["params"])
    create_validator("status-metadata.json").validate(status["message"]["metadata"][CONSENT_EXTENSION])
