"""A card's signature (A2A §8.4): a detached JWS over its RFC 8785 form.

A2A §8.4.1 and the official SDKs disagree on that form, so a card is signed, and may verify, in several.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from a2a.client.card_resolver import parse_agent_card
from a2a.types import AgentCard, AgentCardSignature
from google.api.field_behavior_pb2 import REQUIRED, field_behavior  # type: ignore[import-untyped]
from google.protobuf.json_format import MessageToDict

from hopseal.a2a.compatibility import CanonicalizationError, agent_card_to_dict, canonicalize
from hopseal.wire.jose import InvalidToken, KeySet, PrivateKey, parse_unverified_header

MAX_SIGNATURES = 8
OMITS_HEADER = "omits"  # In a protected header: the members of the card that the signer omitted from the payload.

_SECURITY_SCHEMES = "securitySchemes"


def build_signed_content(card: AgentCard) -> dict[str, Any]:
    """Return the form that a2a-sdk signs and that a pin stores. It omits every member whose value is empty."""
    return _remove_empty_values({**MessageToDict(card), "signatures": None}) or {}


def sign_card(card: AgentCard, key: PrivateKey) -> None:
    card.ClearField("signatures")  # They were created before the card was modified.
    forms = (
        build_signed_content(card),
        # A card that also supports 0.3 is served with both versions' fields, and a2a-sdk drops some when parsing it.
        build_signed_content(parse_agent_card(agent_card_to_dict(card))),
        _apply_presence_rules(MessageToDict(card), AgentCard.DESCRIPTOR, add_required=True),
    )
    for payload in dict.fromkeys(map(canonicalize, forms)):
        protected, signature = key.sign_detached(payload.encode())
        card.signatures.add(protected=protected, signature=signature)


def sign_without_schemes(card: AgentCard, key: PrivateKey) -> None:
    """Add a signature over the form that @a2a-js/sdk derives from a parsed card, which has no `securitySchemes`."""
    payload = canonicalize(_remove_member(build_signed_content(card), _SECURITY_SCHEMES)).encode()
    header: dict[str, object] = {"typ": "JOSE", "kid": key.public.thumbprint, OMITS_HEADER: [_SECURITY_SCHEMES]}
    protected, _, signature = key.sign_payload(payload, header).split(".")
    card.signatures.add(protected=protected, signature=signature)


def is_signed(card: AgentCard, keys: KeySet, form: dict[str, Any] | None = None) -> bool:
    """Whether a signature of `card` covers `form`, by default `build_signed_content`. Ignores `jku` and `jwk`."""
    payload = canonicalize(build_signed_content(card) if form is None else form).encode()
    signatures = filter(_covers_complete_card, card.signatures[:MAX_SIGNATURES])
    return any(key.has_signed(entry.protected, payload, entry.signature) for entry in signatures for key in keys.keys)


def extract_signed_card(document: dict[str, Any], keys: KeySet) -> AgentCard | None:
    """Parse the first form of `document` that one of `keys` signed, so that the result has no unsigned field."""
    card = parse_agent_card(copy.deepcopy(document))  # The parser mutates its argument.
    for form in _generate_forms(card, _remove_member(document, "signatures")):
        with contextlib.suppress(CanonicalizationError):
            if is_signed(card, keys, form):
                return parse_agent_card(copy.deepcopy(form))
    return None


def _generate_forms(card: AgentCard, document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield build_signed_content(card)  # First, because stored pins were taken from this form.
    yield _apply_presence_rules(document, AgentCard.DESCRIPTOR, add_required=True)
    # The example in §8.4.1 does not add the REQUIRED fields that its input lacks.
    yield _apply_presence_rules(document, AgentCard.DESCRIPTOR, add_required=False)
    yield document  # A2A 0.3 defines no canonical form, and its field names are not in the 1.0 schema.
    yield _remove_member(build_signed_content(card), _SECURITY_SCHEMES)  # As @a2a-js/sdk signs a parsed card.


def _covers_complete_card(signature: AgentCardSignature) -> bool:
    """False for `sign_without_schemes`: accepting that signature would let a proxy remove the schemes."""
    try:
        return OMITS_HEADER not in parse_unverified_header(signature.protected)
    except InvalidToken:
        return False


def _apply_presence_rules(document: dict[str, Any], descriptor: Any, *, add_required: bool) -> dict[str, Any]:
    """A2A §8.4.1, rule 1: a default value stays only in a field that is REQUIRED or has explicit presence."""
    form = {}
    for field in descriptor.fields:
        is_required = REQUIRED in field.GetOptions().Extensions[field_behavior]
        value = document.get(field.json_name)
        if value is None and is_required and add_required:
            value = _get_default_value(field)
        if value is not None and (value or is_required or field.has_presence):
            form[field.json_name] = _apply_rules_to_field(value, field, add_required=add_required)
    return form


def _apply_rules_to_field(value: Any, field: Any, *, add_required: bool) -> Any:
    descriptor = field.message_type
    if descriptor is None or descriptor.full_name == "google.protobuf.Struct":  # Free-form JSON has no defaults.
        return value
    if descriptor.GetOptions().map_entry:
        entry = descriptor.fields_by_name["value"]
        return {name: _apply_rules_to_field(member, entry, add_required=add_required) for name, member in value.items()}
    if _is_repeated(field):
        return [_apply_presence_rules(item, descriptor, add_required=add_required) for item in value]
    return _apply_presence_rules(value, descriptor, add_required=add_required)


def _is_repeated(field: Any) -> bool:
    # The protobuf versions that a2a-sdk accepts have no attribute for this in common.
    return bool(field.default_value == [])


def _get_default_value(field: Any) -> Any:
    if field.message_type is None:
        return [] if _is_repeated(field) else field.default_value
    is_map = field.message_type.GetOptions().map_entry
    return [] if _is_repeated(field) and not is_map else {}


def _remove_member(document: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in document.items() if key != name}


def _remove_empty_values(value: Any) -> Any:
    """Recursively remove None and empty strings, lists and objects. Return None if nothing remains."""
    if isinstance(value, dict):
        members = {name: _remove_empty_values(member) for name, member in value.items()}
        return {name: member for name, member in members.items() if member is not None} or None
    if isinstance(value, list):
        items = [_remove_empty_values(item) for item in value]
        return [item for item in items if item is not None] or None
    return None if value == "" else value
