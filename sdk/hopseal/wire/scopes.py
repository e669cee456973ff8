"""Formats the `scope` parameter (RFC 6749 §3.3)."""

from collections.abc import Iterable


def format_scope(scopes: Iterable[str]) -> str:
    """Return `scopes` as a space-separated `scope` value (RFC 6749 §3.3). A string is returned unchanged."""
    return scopes if isinstance(scopes, str) else " ".join(sorted(scopes))


def format_requested_scope(scopes: Iterable[str] | None) -> str:
    """Return the `scope` parameter of a request, or "" to omit it if `scopes` is None.

    An omitted `scope` requests every scope that the edge allows, so an empty `scopes` raises ValueError.
    """
    if scopes is None:
        return ""
    scope = format_scope(scopes)
    if not scope.strip():
        raise ValueError("scopes is empty. Pass at least one scope, or None for every scope that the edge allows")
    return scope
