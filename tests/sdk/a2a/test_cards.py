"""Signed and pinned cards, with a proxy that tampers with them."""

import json

import httpx
import pytest
from a2a.client import A2ACardResolver
from a2a.client.card_resolver import parse_agent_card
from a2a.utils.signing import create_signature_verifier
from cryptography.hazmat.primitives.asymmetric import ed25519
from jwt import PyJWK
from starlette.responses import JSONResponse

import hopseal
from hopseal.a2a.protocol import card_signatures
from hopseal.wire.jose import KeySet, PrivateKey
from hopseal_broker.errors import OperatorError
from hopseal_broker.store.oauth import card_pins
from tests.sdk.a2a.support import (
    INJECTED_TEXT,
    create_tampering_proxy,
    delegate_to_booking,
    run_pin_command,
    unsigned_booking_config,
)
from tests.support.a2a_harness import build_card, complete_task, full_mesh_config

pytestmark = full_mesh_config


def inject_skill_description(document):
    if "skills" in document:
        document["skills"][0]["description"] = INJECTED_TEXT


async def fetch_card_with_stock_client(a2a_harness, **options):
    async with httpx.AsyncClient() as http:
        return await A2ACardResolver(http, a2a_harness.url("booking")).get_agent_card(**options)


def create_stock_verifier(key, algorithm="ES256"):
    return create_signature_verifier(lambda kid, jku: PyJWK(key.public.jwk), [algorithm])


def redeploy_agent(a2a_harness, scripted_executor, **fields):
    modified_card = build_card()
    modified_card.skills[0].description = fields.pop("skill", modified_card.skills[0].description)
    for name, value in fields.items():
        setattr(modified_card, name, value)
    scripted_executor.slot.replace(
        hopseal.a2a.serve(a2a_harness.broker.agent("booking"), modified_card, scripted_executor)
    )


@pytest.mark.parametrize("supports_v0_3", [False, True])
async def test_the_stock_verifier_accepts_a_card_that_is_signed_once(a2a_harness, broker, supports_v0_3):
    agent_card = build_card(interface=(a2a_harness.url("booking"), "JSONRPC"))
    agent_card.description = "Hôtels"
    if supports_v0_3:
        agent_card.supported_interfaces.add(
            url=a2a_harness.url("booking"), protocol_binding="JSONRPC", protocol_version="0.3"
        )
    await a2a_harness.serve_agent("booking", complete_task, agent_card=agent_card, enable_v0_3_compat=supports_v0_3)
    verified_card = await fetch_card_with_stock_client(
        a2a_harness, signature_verifier=create_stock_verifier(broker.keys["booking"])
    )
    assert verified_card == await fetch_card_with_stock_client(a2a_harness)
    assert (await delegate_to_booking(a2a_harness)).card.description == "Hôtels"


def test_an_ed25519_signature_uses_the_algorithm_name_that_stock_verifiers_accept():
    key = PrivateKey(ed25519.Ed25519PrivateKey.generate())
    agent_card = build_card()
    card_signatures.sign_card(agent_card, key)
    create_stock_verifier(key, "EdDSA")(agent_card)
    assert card_signatures.is_signed(agent_card, KeySet([key.public]))


async def test_a_modified_card_is_accepted_by_a_stock_client_and_rejected_by_delegate(
    a2a_harness, broker, advance_clock
):
    def sign_with_other_key(document):
        inject_skill_description(document)
        key = broker.keys["mallory"]
        payload = card_signatures.build_signed_content(parse_agent_card(json.loads(json.dumps(document))))
        token = key.sign(
            json.loads(card_signatures.canonicalize(payload)), jwk=key.public.jwk, jku=broker.url("mallory")
        )
        document["signatures"] = [dict(zip(("protected", "signature"), token.split(".")[::2], strict=True))]

    scripted_executor = await a2a_harness.serve_agent("booking", complete_task)
    original_app = scripted_executor.slot.app
    await delegate_to_booking(a2a_harness)
    scripted_executor.slot.app = create_tampering_proxy(original_app, inject_skill_description)
    assert (await fetch_card_with_stock_client(a2a_harness)).skills[0].description == INJECTED_TEXT
    cached_card = (await delegate_to_booking(a2a_harness)).card
    assert cached_card.skills[0].description != INJECTED_TEXT
    advance_clock(11)
    for edit_document in (
        inject_skill_description,
        sign_with_other_key,
        lambda document: document.pop("signatures"),
        lambda document: document.update(signatures=[{"protected": "é.", "signature": "!"}, {}]),
        lambda document: document.update(skills=7),
    ):
        scripted_executor.slot.app = create_tampering_proxy(original_app, edit_document)
        with pytest.raises(hopseal.DelegationFailed, match=r"not signed|not a well-formed"):
            await delegate_to_booking(a2a_harness)
    assert scripted_executor.runs == 2


async def test_text_that_the_signature_does_not_cover_is_dropped(a2a_harness):
    scripted_executor = await a2a_harness.serve_agent("booking", complete_task)
    scripted_executor.slot.app = create_tampering_proxy(
        scripted_executor.slot.app, lambda document: document.get("securitySchemes", {}).update({INJECTED_TEXT: {}})
    )
    assert INJECTED_TEXT in (await fetch_card_with_stock_client(a2a_harness)).security_schemes
    assert INJECTED_TEXT not in str((await delegate_to_booking(a2a_harness)).card)


@unsigned_booking_config
async def test_an_unsigned_card_is_trusted_unless_it_differs_from_a_pin(a2a_harness, broker):
    scripted_executor = await a2a_harness.serve_agent("booking", complete_task)
    await run_pin_command(broker)
    scripted_executor.slot.app = create_tampering_proxy(scripted_executor.slot.app, inject_skill_description)
    with pytest.raises(hopseal.DelegationFailed, match="differs from its pin"):
        await delegate_to_booking(a2a_harness)
    assert "Unpinned" in await run_pin_command(broker, "--remove")
    assert (await delegate_to_booking(a2a_harness)).card.skills[0].description == INJECTED_TEXT


@pytest.mark.both_databases
async def test_a_card_that_differs_from_its_pin_is_rejected_until_it_is_pinned_again(a2a_harness, broker):
    scripted_executor = await a2a_harness.serve_agent("booking", complete_task)
    redeploy_agent(a2a_harness, scripted_executor, skill=INJECTED_TEXT)
    assert (await delegate_to_booking(a2a_harness)).card.skills[0].description == INJECTED_TEXT
    redeploy_agent(a2a_harness, scripted_executor)
    assert '+ name: "Test"' in await run_pin_command(broker)
    redeploy_agent(a2a_harness, scripted_executor, version="2.10.0")
    await delegate_to_booking(a2a_harness)
    for fields, expected_field in (
        ({"version": INJECTED_TEXT}, "version"),
        ({"skill": f"{INJECTED_TEXT}\x1b\0\u202e"}, "skills[0].desc"),
    ):
        redeploy_agent(a2a_harness, scripted_executor, **fields)
        with pytest.raises(hopseal.DelegationFailed, match="differs from its pin") as error_info:
            await delegate_to_booking(a2a_harness)
        assert expected_field in str(error_info.value)
        assert INJECTED_TEXT not in str(error_info.value)
    output = await run_pin_command(broker)
    assert f'+ skills[0].description: "{INJECTED_TEXT}\\u001b\\u0000\\u202e"' in output
    assert "+ name" not in output
    assert (await delegate_to_booking(a2a_harness)).text == "Done"


async def test_a_card_with_a_bad_signature_is_not_pinned(a2a_harness, broker):
    scripted_executor = await a2a_harness.serve_agent("booking", complete_task)
    scripted_executor.slot.app = create_tampering_proxy(scripted_executor.slot.app, inject_skill_description)
    with pytest.raises(OperatorError, match="not signed"):
        await run_pin_command(broker)
    assert await broker.broker.store.read(card_pins.list_pin_digests) == {}


async def test_a_directory_entry_is_refetched_only_after_expiry_or_a_failed_verification(
    a2a_harness, broker, advance_clock, monkeypatch
):
    key_lookups = []
    original_get_keys = broker.broker.agent_keys.get_keys

    def record_lookup(name):
        key_lookups.append(name)
        return original_get_keys(name)

    monkeypatch.setattr(broker.broker.agent_keys, "get_keys", record_lookup)
    scripted_executor = await a2a_harness.serve_agent("booking", complete_task)
    await delegate_to_booking(a2a_harness)
    await delegate_to_booking(a2a_harness)
    assert len(key_lookups) == 1
    advance_clock(301)
    await delegate_to_booking(a2a_harness)
    assert len(key_lookups) == 2
    scripted_executor.slot.app = create_tampering_proxy(scripted_executor.slot.app, inject_skill_description)
    advance_clock(11)
    with pytest.raises(hopseal.DelegationFailed):
        await delegate_to_booking(a2a_harness)
    assert len(key_lookups) == 3


async def test_the_directory_requires_an_edge_to_the_requested_agent(broker):
    entry = await broker.agent("booking")._broker.post("directory_endpoint", {"audience": "payments"})
    assert entry["url"] == broker.url("payments")
    assert entry["keys"][0]["kid"] == broker.keys["payments"].public.thumbprint
    for form in ({"audience": "booking"}, {"audience": "nobody"}, {"resource": "nowhere"}, {}):
        with pytest.raises(hopseal.BrokerError) as error_info:
            await broker.agent("payments")._broker.post("directory_endpoint", form)
        assert error_info.value.code == "invalid_target"


async def test_the_directory_lists_the_keys_at_a_jwks_uri(broker):
    key = PrivateKey.generate()
    is_available = False

    async def serve_jwks(scope, receive, send):
        if scope["type"] == "http":
            await JSONResponse({"keys": [key.to_public_jwk()]}, 200 if is_available else 502)(scope, receive, send)

    await broker.host("payments", serve_jwks)
    async with broker.stopped():
        config_text = broker.config_file.read_text()
        jwks_uri_setting = f'jwks_uri = "{broker.url("payments")}/jwks"'
        broker.config_file.write_text(config_text.replace('jwks_file = "keys/payments.jwks.json"', jwks_uri_setting))
    with pytest.raises(hopseal.BrokerUnavailable, match="503"):
        await broker.agent("booking")._broker.post("directory_endpoint", {"audience": "payments"}, delays=())
    is_available = True
    entry = await broker.agent("booking")._broker.post("directory_endpoint", {"audience": "payments"})
    assert entry["keys"] == [{**key.public.jwk, "kid": key.public.thumbprint}]
