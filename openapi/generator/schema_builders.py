"""Builders of JSON Schema fragments."""

from collections.abc import Iterable, Mapping
from typing import Any

Json = dict[str, Any]

SCHEMA_REFERENCE_PREFIX = "#/components/schemas/"
JWT_PATTERN = r"[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+"
# Looser than `validate_display_text`, because regular expression dialects share no syntax for a Unicode category.
DISPLAY_TEXT_PATTERN = r"[^\x00-\x1f\x7f-\x9f]+"


def build_reference(name: str, description: str = "") -> Json:
    return _add_description({"$ref": SCHEMA_REFERENCE_PREFIX + name}, description)


def build_string(description: str = "", *, matching: str = "", **keywords: object) -> Json:
    pattern = {"pattern": f"^{matching}$"} if matching else {}
    return _add_description({"type": "string", **pattern, **keywords}, description)


def build_display_text(description: str, max_length: int) -> Json:
    return build_string(description, matching=DISPLAY_TEXT_PATTERN, maxLength=max_length)


def build_enum(values: Iterable[str], description: str = "") -> Json:
    return build_string(description, enum=list(values))


def build_url(description: str = "") -> Json:
    return build_string(description, format="uri")


def build_jwt(description: str = "") -> Json:
    return build_string(description, matching=JWT_PATTERN)


def build_base64url(description: str) -> Json:
    return build_string(description, matching="[A-Za-z0-9_-]+")


def build_seconds(description: str = "") -> Json:
    return _add_description({"type": "integer", "minimum": 0}, description)


def build_boolean(description: str = "") -> Json:
    return _add_description({"type": "boolean"}, description)


def build_array(items: Json, description: str = "", **keywords: object) -> Json:
    return _add_description({"type": "array", "items": items, **keywords}, description)


def build_object(members: Mapping[str, Json], description: str = "", **keywords: object) -> Json:
    """A member whose name ends in `?` is optional."""
    properties = {name.removesuffix("?"): schema for name, schema in members.items()}
    required = [name for name in members if not name.endswith("?")]
    return _add_description({"type": "object", "properties": properties, "required": required, **keywords}, description)


def _add_description(schema: Json, description: str) -> Json:
    return {"description": description, **schema} if description else schema
