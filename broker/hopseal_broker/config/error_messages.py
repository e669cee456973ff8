"""Formatting pydantic's validation errors as a config key and a hint."""

import difflib

from pydantic_core import ErrorDetails

from hopseal_broker.config.model import MISPLACED_KEY_MESSAGE, Config, Notify, Provider
from hopseal_broker.rules.policy import Agent, Connection, Table

Location = tuple[int | str, ...]


def describe_validation_error(error: ErrorDetails) -> str:
    """Returns `key: description`. It omits the value, which may be a secret."""
    match error["type"]:
        case "string_type" | "tuple_type" if _is_misplaced(error["loc"]):
            return f"{format_key_path(error['loc'])}: {MISPLACED_KEY_MESSAGE}"
        case "extra_forbidden":
            return _describe_unknown_key(error["loc"])
        case "missing":
            description = "this key is required. Add it"
            if len(error["loc"]) == 1:
                description += " above the first table"
        case "tuple_type" | "frozen_set_type":
            description = 'must be a list, such as ["a", "b"]'
        case "model_type" | "dict_type":
            description = "must be a table, such as { key = value } or one under a [header] in single brackets"
        case "path_type":
            description = "must be a file path, in quotes"
        case "int_type" | "int_parsing" | "int_from_float":
            description = "must be an integer, with no unit"
        case "bool_type" | "bool_parsing":
            description = "must be true or false"
        case "string_type":
            description = "must be a string, in quotes"
        case _:
            description = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{format_key_path(error['loc'])}: {description}."


def suggest_key(location: Location) -> str | None:
    """Returns the known key that is closest to the unknown key at `location`, if any is close."""
    matches = difflib.get_close_matches(str(location[-1]).lower(), _list_known_keys(location), n=1)
    return matches[0] if matches else None


def format_key_path(location: Location) -> str:
    return ".".join(ascii(str(part))[1:-1] for part in location if part != "[key]")


def _is_misplaced(location: Location) -> bool:
    """These tables accept any key, so a top-level key that was appended to one causes a type error instead."""
    return location[:-1] in (("scopes",), ("notify", "people")) and location[-1] in Config.model_fields


def _describe_unknown_key(location: Location) -> str:
    if location[-1] in Config.model_fields:
        hint = "It belongs at the top of the file, above the first table."
    elif suggestion := suggest_key(location):
        hint = f"Did you mean {suggestion}?"
    else:
        hint = f"Valid keys are: {', '.join(_list_known_keys(location))}."
    return f"{format_key_path(location)}: unknown key. {hint}"


def _list_known_keys(location: Location) -> list[str]:
    tables: dict[int | str, type[Table]] = {
        "agents": Agent,
        "providers": Provider,
        "notify": Notify,
        "connections": Connection,
    }
    model = tables.get(location[0], Config) if len(location) > 1 else Config
    return list(model.model_fields)
