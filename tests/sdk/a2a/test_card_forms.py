"""The canonical forms of a signed card, and the choice among its interfaces."""

import httpx
import pytest
import rfc8785
from a2a.types import AgentCard, Part
from starlette.responses import JSONResponse

import hopseal
from hopseal.a2a.client import card_resolver
from hopseal.a2a.protocol import card_signatures
from hopseal.wire.jose import KeySet
from tests.sdk.a2a.support import (
    INJECTED_TEXT,
    create_tampering_proxy,
    create_task_tampering_proxy,
    delegate_to_booking,
    get_first_artifact_parts,
    run_pin_command,
)
from tests.support.a2a_harness import BINDINGS, build_card, complete_task, full_mesh_config

pytestmark = full_mesh_config

CARD_PATH = "/.well-known/agent-card.json"


def build_forms(url):
    """Map each form's name to the served card and the signed payload."""
    interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    minimal = {"name": "Booking", "supportedInterfaces": [interface], "capabilities": {"streaming": False}}
    partial = minimal | {"description": "", "skills": []}
    complete = partial | {"version": "", "defaultInputModes": [], "defaultOutputModes": []}
    defaults = {"capabilities": {"streaming": False, "extensions": []}, "securitySchemes": {}}
    nested = {
        "iconUrl": "",
        "skills": [{"id": "book", "name": "Book", "description": "", "tags": []}],
        "capabilities": {"extensions": [{"uri": "urn:example", "params": {"empty": "", "null": None}}]},
        "securityRequirements": [{"schemes": {"dpop": {}}}],
    }
    legacy = {"name": "Booking", "url": url, "protocolVersion": "0.3.0", "capabilities": {}, "skills": []}
    return {
        "no empty values": (complete, minimal),
        "required fields": (complete | defaults, complete),
        "required fields that are not served": (minimal, complete),
        "only the served required fields": (partial | defaults, partial),
        "nested empty values": (complete | nested | {"securitySchemes": {}}, complete | nested),
        "0.3": (legacy, legacy),
    }


async def serve_signed_card(a2a_harness, document, payload):
    protected, signature = a2a_harness.broker.keys["booking"].sign_detached(rfc8785.dumps(payload))
    document["signatures"] = [{"protected": protected, "signature": signature}]
    replaceable_app = (await a2a_harness.serve_agent("booking", complete_task, enable_v0_3_compat=True)).slot
    app = replaceable_app.app

    async def serve_card(scope, receive, send):
        await (JSONResponse(document) if scope["path"] == CARD_PATH else app)(scope, receive, send)

    replaceable_app.app = serve_card


@pytest.mark.parametrize("form_name", build_forms(""))
async def test_each_form_verifies_and_can_be_pinned_until_it_is_modified(a2a_harness, broker, form_name):
    document, payload = build_forms(a2a_harness.url("booking"))[form_name]
    await serve_signed_card(a2a_harness, document, payload)
    assert '+ name: "Booking"' in await run_pin_command(broker)
    assert (await delegate_to_booking(a2a_harness)).text == "Done"
    document["description"] = INJECTED_TEXT
    with pytest.raises(hopseal.DelegationFailed, match="not signed"):
        await delegate_to_booking(a2a_harness)


async def test_a_member_outside_the_signed_form_is_not_trusted(a2a_harness):
    document, payload = build_forms(a2a_harness.url("booking"))["required fields"]
    # a2a-sdk reads these 0.3 and snake-case names, which the form of A2A §8.4.1 omits.
    await serve_signed_card(
        a2a_harness, document | {"security": [{INJECTED_TEXT: ["a"]}], "icon_url": INJECTED_TEXT}, payload
    )
    verified_card = (await delegate_to_booking(a2a_harness)).card
    assert verified_card.name == "Booking"
    assert INJECTED_TEXT not in str(verified_card)


async def test_serve_signs_the_form_of_the_specification(a2a_harness, broker):
    agent_card = build_card()
    agent_card.ClearField("skills")
    agent_card.description = ""
    await a2a_harness.serve_agent("booking", complete_task, agent_card=agent_card)
    async with httpx.AsyncClient() as http:
        document = (await http.get(a2a_harness.url("booking") + CARD_PATH)).json()
    entries = document.pop("signatures")
    payload = rfc8785.dumps(document | {"skills": [], "description": ""})
    key = broker.keys["booking"].public
    assert sum(key.has_signed(entry["protected"], payload, entry["signature"]) for entry in entries) == 1


@pytest.mark.parametrize("change", ["removed", "modified"])
async def test_the_signature_for_javascript_clients_does_not_expose_the_schemes(a2a_harness, change):
    def edit_schemes(document):
        if change == "removed":
            document.pop("securitySchemes", None)
        elif "securitySchemes" in document:
            document["securitySchemes"]["hopseal"]["oauth2SecurityScheme"]["description"] = INJECTED_TEXT

    replaceable_app = (await a2a_harness.serve_agent("booking", complete_task)).slot
    replaceable_app.app = create_tampering_proxy(replaceable_app.app, edit_schemes)
    with pytest.raises(hopseal.DelegationFailed, match="not signed"):
        await delegate_to_booking(a2a_harness)


@pytest.mark.parametrize("is_dual_version", [False, True])
async def test_the_card_of_serve_matches_a_pin_in_the_released_format(a2a_harness, broker, is_dual_version):
    url = a2a_harness.url("booking")
    issuer = broker.issuer
    versions = ["1.0", "0.3"] if is_dual_version else ["1.0"]
    flow = {
        "authorizationUrl": f"{issuer}/authorize",
        "tokenUrl": f"{issuer}/token",
        "scopes": {"openid": "Optional: an ID token"},
    }
    scheme = {
        "description": "A Hopseal hop, sent under the DPoP scheme with a proof (RFC 9449).",
        "oauth2MetadataUrl": f"{issuer}/.well-known/oauth-authorization-server",
        "flows": {"authorizationCode": flow if is_dual_version else flow | {"pkceRequired": True}},
    }
    extension = {
        "uri": "urn:hopseal:a2a:consent:v1",
        "description": "A task that waits for the user's approval says so with the broker's notices.",
        "params": {"issuer": issuer, "resource": url, "dpop_algs": ["ES256", "PS256", "RS256", "Ed25519", "EdDSA"]},
    }
    stored_pin = {
        "name": "Booking",
        "supportedInterfaces": [
            {"url": url, "protocolBinding": binding, "protocolVersion": version}
            for version in versions
            for binding in BINDINGS
        ],
        "capabilities": {"extensions": [extension]},
        "securitySchemes": {"hopseal": {"oauth2SecurityScheme": scheme}},
    }
    await a2a_harness.serve_agent(
        "booking", complete_task, agent_card=AgentCard(name="Booking"), enable_v0_3_compat=is_dual_version
    )
    async with httpx.AsyncClient() as http:
        document = await card_resolver.fetch_card(http, url)
    keys = KeySet([broker.keys["booking"].public])
    assert card_signatures.build_signed_content(card_resolver.read_card(document, url, keys, stored_pin)) == stored_pin


async def write_markdown(context, updater):
    await updater.add_artifact([Part(text="# Trip", media_type="text/markdown")])
    await updater.complete()


async def test_the_current_version_is_preferred_over_an_earlier_legacy_interface(a2a_harness):
    agent_card = build_card()
    url = a2a_harness.url("booking")
    agent_card.supported_interfaces.add(url=url, protocol_binding="JSONRPC", protocol_version="0.3")
    agent_card.supported_interfaces.add(url=url, protocol_binding="HTTP+JSON", protocol_version="1.0")
    await a2a_harness.serve_agent("booking", write_markdown, agent_card=agent_card, enable_v0_3_compat=True)
    assert (await delegate_to_booking(a2a_harness)).task.artifacts[0].parts[0].media_type == "text/markdown"


async def test_the_legacy_digest_is_not_accepted_over_the_current_version(a2a_harness):
    replaceable_app = (await a2a_harness.serve_agent("booking", write_markdown)).slot
    replaceable_app.app = create_task_tampering_proxy(
        replaceable_app.app, lambda task: get_first_artifact_parts(task)[0].pop("mediaType")
    )
    with pytest.raises(hopseal.DelegationFailed, match="other artifacts"):
        await delegate_to_booking(a2a_harness)


async def test_an_artifact_that_is_modified_over_the_legacy_version_is_rejected(a2a_harness):
    def modify_text(document):
        for artifact in document.get("result", {}).get("artifacts", ()):
            artifact["parts"][0]["text"] = INJECTED_TEXT

    agent_card = build_card()
    agent_card.supported_interfaces.add(
        url=a2a_harness.url("booking"), protocol_binding="JSONRPC", protocol_version="0.3"
    )
    replaceable_app = (
        await a2a_harness.serve_agent("booking", write_markdown, agent_card=agent_card, enable_v0_3_compat=True)
    ).slot
    replaceable_app.app = create_tampering_proxy(replaceable_app.app, modify_text)
    with pytest.raises(hopseal.DelegationFailed, match="other artifacts"):
        await delegate_to_booking(a2a_harness)
