"""The `authorization_details` parameter (RFC 9396 §2)."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from hopseal.wire import json_limits
from hopseal.wire.authorization_details import Budget, Details, parse_budget, parse_details
from hopseal_broker.errors import InvalidAuthorizationDetails
from hopseal_broker.rules.forms import Form

MAX_LENGTH = 16_384


def read_details(form: Form) -> Details:
    return _parse_single_element(form["authorization_details"], parse_details)


def read_budget(form: Mapping[str, str]) -> Budget | None:
    """Reads the optional `budget` details, the only type that is accepted when a chain starts."""
    if "authorization_details" not in form:
        return None
    return _parse_single_element(form["authorization_details"], parse_budget)


def _parse_single_element[T](text: str, parse: Callable[[object], T]) -> T:
    try:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is longer than {MAX_LENGTH} characters")
        json_limits.check_json_limits(text.encode())
        array = json.loads(text, object_pairs_hook=_reject_duplicate_members)
        if not isinstance(array, list) or len(array) != 1:
            raise ValueError("it must be a JSON array of one object")
        return parse(array[0])
    except json_limits.JsonTooDeep:
        description = "it is nested too deeply"
    except json.JSONDecodeError, json_limits.JsonLimitExceeded:
        description = "it is not JSON"
    except ValueError as error:
        description = str(error)
    raise InvalidAuthorizationDetails(f"In authorization_details, {description}.")


def _reject_duplicate_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # With two amounts in one object, the agent's own parser might use the one that the user never saw.
    members = dict(pairs)
    if len(members) != len(pairs):
        raise ValueError("an object repeats a field")
    return members
