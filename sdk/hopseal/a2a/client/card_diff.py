"""Compares a card with the one that the operator pinned."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

JsonPath = tuple[str | int, ...]

# Only a numeric version may differ from the pin. Any other value is free text that a model may read.
_NUMERIC_VERSION = re.compile(r"v?[0-9]{1,9}(\.[0-9]{1,9}){0,3}")


class CardChange(NamedTuple):
    """The values are ASCII JSON, or None if the card has no value at `path`."""

    path: JsonPath
    old_value: str | None
    new_value: str | None


def list_changes(pinned: dict[str, Any], card: dict[str, Any]) -> list[CardChange]:
    old_values = dict(_flatten_values(pinned, ()))
    new_values = dict(_flatten_values(card, ()))
    may_version_change = bool(pinned and _NUMERIC_VERSION.fullmatch(card.get("version", "")))
    changes = []
    for path in new_values | old_values:
        if path == ("version",) and may_version_change:
            continue
        if old_values.get(path) != new_values.get(path):
            changes.append(CardChange(path, old_values.get(path), new_values.get(path)))
    return changes


def format_path(path: JsonPath) -> str:
    segments = [f"[{segment}]" if isinstance(segment, int) else f".{segment}" for segment in path]
    return "".join(segments).removeprefix(".")


def list_changed_fields(pinned: dict[str, Any], card: dict[str, Any]) -> list[str]:
    """Return only field names that A2A defines. The callee chooses deeper keys, such as a security scheme's name."""
    fields = []
    for change in list_changes(pinned, card):
        depth = 3 if change.path[0] == "skills" else 1
        fields.append(format_path(change.path[:depth]))
    return list(dict.fromkeys(fields))


def _flatten_values(value: object, path: JsonPath) -> Iterator[tuple[JsonPath, str]]:
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _flatten_values(member, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flatten_values(item, (*path, index))
    else:
        yield path, json.dumps(value)
