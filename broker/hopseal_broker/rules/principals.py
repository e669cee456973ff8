"""Principals, which identify whom a chain acts for: `local|alice`, `<provider>|<sub>` or `agent|<id>`."""

from collections.abc import Collection

from hopseal.wire.display_text import build_sort_key, validate_display_text

LOCAL = "local"
AGENT = "agent"


def build_agent_principal(agent_id: str) -> str:
    return f"{AGENT}|{agent_id}"


def is_user(principal: str) -> bool:
    return not principal.startswith(f"{AGENT}|")


def parse_user_principal(name: str, providers: Collection[str]) -> str:
    """Returns the principal for `name`, whose realm defaults to `local`. Raises ValueError if it is not a user's."""
    realm, subject = name.split("|", 1) if "|" in name else (LOCAL, name)
    if realm != LOCAL and realm not in providers:
        raise ValueError(f"the part before | must be one of: {', '.join([LOCAL, *providers])}")
    if validate_display_text(subject, "the name", limit=255) != subject.strip():
        raise ValueError("the name must not start or end with a space")
    if build_sort_key(subject) != subject:  # It would look like another user's name.
        raise ValueError("the name must not hold an invisible formatting character")
    return f"{realm}|{subject}"
