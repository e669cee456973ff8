"""The differences between third-party OAuth servers and RFC 6749."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit


@dataclass(frozen=True, slots=True)
class Vendor:
    domains: tuple[str, ...] = ()  # A token endpoint in one of these domains selects the vendor.
    scope_parameter: str | None = "scope"  # None if permissions are set on the app, and not per request.
    scope_separator: str = " "
    authorization_parameters: Mapping[str, str] = field(default_factory=dict)
    offline_scopes: frozenset[str] = frozenset()  # Requested to obtain a refresh token. They grant no other access.
    downscopes_on_refresh: bool = True
    is_scope_case_sensitive: bool = True
    implied_scope_prefix: str = ""
    scope_aliases: Mapping[str, str] = field(default_factory=dict)
    uses_json_body: bool = False
    headers: Mapping[str, str] = field(default_factory=dict)
    user_token_member: str | None = None  # The object that holds the user's tokens in the response to a code.
    invalid_grant_errors: frozenset[tuple[int, str]] = frozenset()  # HTTP status and error code.
    token_members: frozenset[str] = frozenset()  # Released with the access token.

    def normalize_scope(self, scope: str) -> str:
        """Returns a value that is equal for all aliases of `scope`."""
        scope = scope if self.is_scope_case_sensitive else scope.lower()
        return self.scope_aliases.get(scope, scope).removeprefix(self.implied_scope_prefix)


VENDORS: Mapping[str, Vendor] = {
    "standard": Vendor(),
    "atlassian": Vendor(
        domains=("auth.atlassian.com",),
        authorization_parameters={"audience": "api.atlassian.com", "prompt": "consent"},
        offline_scopes=frozenset({"offline_access"}),
        downscopes_on_refresh=False,
        uses_json_body=True,
        invalid_grant_errors=frozenset({(403, "unauthorized_client")}),
    ),
    "github": Vendor(domains=("github.com",), downscopes_on_refresh=False),
    "google": Vendor(
        domains=("googleapis.com", "accounts.google.com"),
        authorization_parameters={"access_type": "offline", "prompt": "consent"},
        scope_aliases={
            "email": "https://www.googleapis.com/auth/userinfo.email",
            "profile": "https://www.googleapis.com/auth/userinfo.profile",
        },
    ),
    "microsoft": Vendor(
        domains=("login.microsoftonline.com", "login.microsoftonline.us"),
        offline_scopes=frozenset({"offline_access"}),
        is_scope_case_sensitive=False,
        implied_scope_prefix="https://graph.microsoft.com/",
    ),
    "notion": Vendor(
        domains=("api.notion.com",),
        scope_parameter=None,
        authorization_parameters={"owner": "user"},
        downscopes_on_refresh=False,
        uses_json_body=True,
        headers={"Notion-Version": "2025-09-03"},
        token_members=frozenset({"bot_id", "workspace_id"}),
    ),
    "salesforce": Vendor(
        domains=("salesforce.com",), offline_scopes=frozenset({"refresh_token"}), downscopes_on_refresh=False
    ),
    "slack": Vendor(
        domains=("slack.com",),
        scope_parameter="user_scope",
        scope_separator=",",
        downscopes_on_refresh=False,
        user_token_member="authed_user",
        invalid_grant_errors=frozenset({(200, "token_revoked"), (200, "token_expired"), (200, "account_inactive")}),
    ),
}


def select_vendor(name: str | None, token_endpoint: str) -> Vendor:
    """Returns the vendor `name` or, if that is None, the vendor whose domain contains `token_endpoint`."""
    if name is not None:
        return VENDORS[name]
    host = f".{urlsplit(token_endpoint).hostname}"
    for vendor in VENDORS.values():
        if any(host.endswith(f".{domain}") for domain in vendor.domains):
            return vendor
    return VENDORS["standard"]
