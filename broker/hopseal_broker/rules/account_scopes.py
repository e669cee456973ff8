"""Pseudo-scopes in `wider_scope`. The passkey signs them, so a token is released only if the page showed each one."""

UNSTATED_SCOPE = "hopseal:unstated"  # The third party did not state the token's scope.
SHARED_TOKEN = "hopseal:shared"  # Every approved agent receives the same token.
MARKERS = frozenset({UNSTATED_SCOPE, SHARED_TOKEN})


def format_scope(scopes: frozenset[str] | set[str]) -> str:
    return " ".join(sorted(scopes))
