"""Provider-specific token rules. Only `list_issuer_aliases` and `get_iat_backdate` accept more than the standards."""

from hopseal.wire.jose import Claims, InvalidToken

_GOOGLE_ISSUER = "https://accounts.google.com"

# By issuer prefix: the seconds by which `iat` precedes the time of issue.
_IAT_BACKDATES = {"https://login.microsoftonline.com/": 300, "https://sts.windows.net/": 300}

# Keycloak's `typ` header is always JWT. Its `typ` claim distinguishes these from Refresh, Offline and Logout.
_ACCESS_TOKEN_TYPES = ("at+jwt", "bearer", "dpop")
_OTHER_TOKEN_TYPES = ("jwt", "id")


def list_issuer_aliases(issuer: str) -> tuple[str, ...]:
    """Returns the accepted `iss` values. Google documents two; all other issuers must match exactly."""
    return (issuer, issuer.removeprefix("https://")) if issuer == _GOOGLE_ISSUER else (issuer,)


def get_iat_backdate(issuer: str) -> int:
    return next((seconds for prefix, seconds in _IAT_BACKDATES.items() if issuer.startswith(prefix)), 0)


def _get_token_type(members: Claims) -> str:
    return str(members.get("typ", "JWT")).lower().removeprefix("application/")  # RFC 7515 §4.1.9


def require_id_or_access_token(header: Claims, claims: Claims) -> None:
    """Raises InvalidToken for other JWTs that the provider signs with the same keys, such as logout tokens."""
    if _get_token_type(header) == "okta-internal-at+jwt":
        raise InvalidToken("is an access token that only Okta may read; send the ID token")
    if (
        _get_token_type(header) not in ("jwt", "at+jwt")
        or _get_token_type(claims) not in _ACCESS_TOKEN_TYPES + _OTHER_TOKEN_TYPES
        or "events" in claims
    ):
        raise InvalidToken("is neither an ID token nor an access token")


def is_marked_as_access_token(header: Claims, claims: Claims) -> bool:
    return _get_token_type(header) in _ACCESS_TOKEN_TYPES or _get_token_type(claims) in _ACCESS_TOKEN_TYPES


def require_user_token(claims: Claims, subject_claim: str) -> None:
    """Raises InvalidToken if `claims` show that the token represents a client and not a user (RFC 9068 §5)."""
    subject = claims.get("sub")
    is_okta_access_token = "cid" in claims and str(claims.get("jti")).startswith("AT.")
    if (
        (subject is not None and subject in (claims.get("client_id"), claims.get("azp"), claims.get("cid")))
        or claims.get("idtyp") == "app"  # Entra ID
        or ("tid" in claims and subject is not None and subject == claims.get("oid"))  # Entra ID: idtyp is optional
        or str(subject).endswith("@clients")  # Auth0
        or claims.get("gty") == "client-credentials"  # Auth0
        or str(claims.get("preferred_username")).startswith("service-account-")  # Keycloak
        or (is_okta_access_token and "uid" not in claims)
    ):
        raise InvalidToken("was issued to an application for itself, not for a person")
    # By default this `sub` is the login, which is an email address, and differs from the ID token's `sub`.
    if is_okta_access_token and subject_claim == "sub" and subject != claims["uid"]:
        raise InvalidToken("has an Okta login as its sub; send the ID token, or have Okta put the user's ID there")
