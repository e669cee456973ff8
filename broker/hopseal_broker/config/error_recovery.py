"""Replacing a config's invalid values with placeholders, so that one run reports schema and reference errors together.

The reference checks need a validated `Config`. Dropping an invalid value or table instead would hide the errors in the
rest of it, and cause false ones, such as an edge to an agent that has no url.
"""

import contextlib
from collections import Counter
from typing import Any

from pydantic import ValidationError

from hopseal_broker.config import error_messages
from hopseal_broker.config.error_messages import Location
from hopseal_broker.config.model import Config

_PLACEHOLDER_DOMAIN = "stand-in.invalid"
_PLACEHOLDER_COUNT = 3  # The length of `candidates` in `_replace_value`.
_MAX_VALIDATION_PASSES = 20  # Each nesting level needs at most one pass for each candidate.


class PlaceholderConfig:
    """Builds a valid `Config` from invalid values, and records which keys hold placeholders."""

    def __init__(self) -> None:
        self._attempt_counts: Counter[Location] = Counter()

    def build_config(self, values: dict[str, Any]) -> Config | None:
        """Mutates `values` until they validate, or returns None. The result must only be used to find problems."""
        for _ in range(_MAX_VALIDATION_PASSES):
            try:
                return Config.model_validate(values)
            except ValidationError as error:
                for details in error.errors():
                    # An earlier error in this pass may have replaced the parent table.
                    with contextlib.suppress(LookupError, TypeError):
                        self._recover_from_error(values, details["loc"], details["type"])
        return None

    def is_placeholder_error(self, problem: str) -> bool:
        """Returns True if `problem` concerns a placeholder instead of the operator's own value."""
        if _PLACEHOLDER_DOMAIN in problem:
            return True
        key_paths = map(error_messages.format_key_path, self._attempt_counts)
        return any(problem.startswith((f"{key_path}:", f"{key_path}.")) for key_path in key_paths)

    def _recover_from_error(self, values: dict[str, Any], location: Location, error_type: str) -> None:
        if location[-1] == "[key]":  # pydantic's marker for an invalid dictionary key.
            del _find_parent_table(values, location[:-1])[location[-2]]
            return
        parent = _find_parent_table(values, location)
        is_exhausted = self._attempt_counts[location] >= _PLACEHOLDER_COUNT
        if isinstance(location[-1], int) and (is_exhausted or not isinstance(parent, list)):
            location = location[:-1]  # Replace the list itself: removing one item would change the other indexes.
            parent = _find_parent_table(values, location)
        if error_type == "extra_forbidden":
            self._remove_unknown_key(values, parent, location)
        else:
            self._replace_value(parent, location)

    def _remove_unknown_key(self, values: dict[str, Any], parent: Any, location: Location) -> None:
        value = parent.pop(location[-1])
        intended_key = error_messages.suggest_key(location)
        if intended_key is None:
            return
        intended_table = parent.get(intended_key, {})
        if isinstance(value, dict) and isinstance(intended_table, dict):
            parent[intended_key] = value | intended_table  # Other keys may refer to the misspelt table's entries.
        elif intended_key not in parent:
            self._recover_from_error(values, (*location[:-1], intended_key), "missing")

    def _replace_value(self, parent: Any, location: Location) -> None:
        """Tries the next candidate at `location`, or deletes the key after the last one."""
        attempt_index = self._attempt_counts[location]
        self._attempt_counts[location] += 1
        # Valid as a URL, a label, a scope or a path. It is unique, because agent URLs must be.
        url = f"https://{self._attempt_counts.total()}.{_PLACEHOLDER_DOMAIN}"
        candidates = [url, f"{url}/{{email}}", {}]
        if attempt_index < len(candidates):
            parent[location[-1]] = candidates[attempt_index]
        else:
            del parent[location[-1]]


def _find_parent_table(values: Any, location: Location) -> Any:
    for part in location[:-1]:
        values = values[part]
    return values
