"""Mapping config keys to their source lines. tomllib parses each statement, but reports no positions."""

import contextlib
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Key = tuple[str, ...]

# An agent's keys that never hold a secret. The query of a jwks_uri or a redirect URI could.
_PUBLIC_AGENT_KEYS = frozenset(
    {"name", "url", "jwks_file", "accepts", "acts_alone", "starts_from", "may_call", "may_ask", "may_use"}
)
_BEFORE_COMMENT = re.compile(r"""(?:"(?:[^"\\]|\\.)*"|'[^']*'|[^#"'])*""")


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    text: str | None  # Without its comment. None if it might hold a secret.


class SourceMap:
    """The line of each key in `text`, which must be valid TOML."""

    def __init__(self, text: str) -> None:
        self._lines: dict[Key, Line] = {}
        table: Key = ()
        for first_line_number, lines, values in _split_statements(text):
            is_header = lines[0].lstrip().startswith("[")
            keys = list(_iterate_keys(values, () if is_header else table))
            if is_header:
                table = keys[-1]
            is_public = all(key[0] == "agents" and _PUBLIC_AGENT_KEYS.issuperset(key[2:3]) for key in keys)
            offset = 0
            for key in keys:
                # An inline table can span several lines, and its keys are in source order.
                offset = _find_key_offset(lines, key[-1], start=offset)
                line = Line(first_line_number + offset, _strip_comment(lines[offset]) if is_public else None)
                if key not in self._lines or (is_header and key == table):
                    self._lines[key] = line

    def find_nearest_line(self, key: Key) -> Line | None:
        """Returns the line of `key` or, if it is missing, of its innermost enclosing table."""
        for length in range(len(key), 0, -1):
            if key[:length] in self._lines:
                return self._lines[key[:length]]
        return None


def _find_key_offset(lines: list[str], name: str, *, start: int) -> int:
    """Returns the index of the first line from `start` that defines `name`, or `start` if none does."""
    pattern = re.compile(rf"""(?<![\w-]){re.escape(name)}["']?\s*[=.]""")
    for index in range(start, len(lines)):
        if pattern.search(_strip_comment(lines[index])):
            return index
    return start


def _split_statements(text: str) -> Iterator[tuple[int, list[str], dict[str, Any]]]:
    """Yields each statement's first line number, lines and values. A statement ends as soon as it parses."""
    lines: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):  # splitlines() also breaks where TOML does not.
        lines.append(line)
        with contextlib.suppress(tomllib.TOMLDecodeError):
            values = tomllib.loads("\n".join([*lines, ""]))
            yield number - len(lines) + 1, lines, values
            lines = []


def _iterate_keys(values: Mapping[str, Any], prefix: Key) -> Iterator[Key]:
    for name, value in values.items():
        yield (*prefix, name)
        if isinstance(value, dict):
            yield from _iterate_keys(value, (*prefix, name))


def _strip_comment(line: str) -> str:
    match = _BEFORE_COMMENT.match(line)
    return match[0].strip() if match else ""
