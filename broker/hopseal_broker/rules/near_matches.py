"""Suggests known names that are similar to a mistyped one."""

import difflib
import unicodedata
from collections.abc import Iterable, Mapping

MAX_MATCHES = 5
_MIN_SIMILARITY = 0.75


def find_near_matches(name: str, aliases: Mapping[str, Iterable[str | None]]) -> list[str]:
    """Returns the keys of `aliases` that resemble `name`, or whose aliases do, closest first."""
    requested = _normalize_name(name)
    scores = {
        candidate: max(
            difflib.SequenceMatcher(None, requested, _normalize_name(alias or "")).ratio()
            for alias in (candidate, *other_names)
        )
        for candidate, other_names in aliases.items()
    }
    matches = [candidate for candidate, score in scores.items() if score >= _MIN_SIMILARITY]
    return sorted(matches, key=lambda candidate: (-scores[candidate], candidate))[:MAX_MATCHES]


def _normalize_name(name: str) -> str:
    """Drops the provider prefix and the email domain, which many users share."""
    return unicodedata.normalize("NFKC", name).casefold().split("|", 1)[-1].partition("@")[0].strip()
