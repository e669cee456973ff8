"""Requests to a third party's token endpoint. Errors never quote the request or response, which contain secrets."""

import asyncio
import contextlib
import re
from collections.abc import Mapping, Set
from typing import Any

import httpx

from hopseal.http.responses import FETCH_SECONDS, FetchError, InvalidResponse, ResponseTooLarge, read_json_object
from hopseal.http.ssrf import NonPublicAddress

_HEADERS = {
    "Accept": "application/json",
    "Accept-Encoding": "identity",
    "User-Agent": "hopseal",
}

# RFC 6749 §4.1.2.1 and §5.2, and OpenID Connect Core §3.1.2.6.
_KNOWN_ERROR_CODES = (
    "access_denied",
    "account_selection_required",
    "consent_required",
    "interaction_required",
    "invalid_client",
    "invalid_request",
    "invalid_scope",
    "login_required",
    "server_error",
    "temporarily_unavailable",
    "unauthorized_client",
    "unsupported_grant_type",
    "unsupported_response_type",
)


# The user must authorize again. The last two are GitHub's and Slack's, and have no other meaning elsewhere.
_INVALID_GRANT_CODES = (
    "invalid_grant",
    "invalid_scope",
    "consent_required",
    "interaction_required",
    "login_required",
    "bad_refresh_token",
    "invalid_refresh_token",
)


class GrantRejected(Exception):
    """The server rejected the code or refresh token. The argument is an error code from a fixed list."""


class ErrorResponse(FetchError):
    """An error response that does not show the grant to be invalid."""

    def __init__(self, url: str, response: httpx.Response, code: object) -> None:
        super().__init__(f"{url} answered {response.status_code} with {sanitize_error_code(code)}")
        self.code = sanitize_error_code(code)
        retry_after = response.headers.get("Retry-After", "")
        self.retry_after = int(retry_after) if re.fullmatch(r"[0-9]{1,9}", retry_after) else 0


def sanitize_error_code(code: object) -> str:
    """Returns `code` if it is a standard error code, so that no other third-party text reaches a log or page."""
    return str(code) if code in _KNOWN_ERROR_CODES else "an unknown error"


async def post_token_request(
    http: httpx.AsyncClient,
    url: str,
    *,
    headers: Mapping[str, str],
    form: str,
    invalid_grant_errors: Set[tuple[int, str]] = frozenset(),
) -> dict[str, Any]:
    """Posts `form` to `url`, and returns the successful token response.

    Raises:
        GrantRejected: The error code is in `_INVALID_GRANT_CODES`, or its status and code in `invalid_grant_errors`.
        FetchError: Any other failure.
    """
    headers = {"Content-Type": "application/x-www-form-urlencoded", **headers}
    response, document = await send_request(http, "POST", url, headers=headers, content=form)
    status = response.status_code
    code = document.get("error") if document else None
    is_outage = status == 429 or status >= 500
    is_invalid_grant = isinstance(code, str) and (
        code in _INVALID_GRANT_CODES or (status, code) in invalid_grant_errors
    )
    if is_invalid_grant and not is_outage:
        raise GrantRejected(code)
    if document is None and not is_outage:
        raise FetchError(f"{url} answered {status} without a JSON object")
    if document is None or status != 200 or code:  # Some servers report errors with status 200.
        raise ErrorResponse(url, response, code)
    return document


async def send_request(
    http: httpx.AsyncClient, method: str, url: str, *, headers: Mapping[str, str], content: str | None = None
) -> tuple[httpx.Response, dict[str, Any] | None]:
    """Reads one JSON object, bounded in size and time. A redirect would take the credentials with it."""
    try:
        # Built apart from the client, so that a cookie set during one user's sign-in is not sent with another's.
        request = httpx.Request(method, url, headers={**_HEADERS, **headers}, content=content)
        async with (
            asyncio.timeout(FETCH_SECONDS),
            contextlib.aclosing(await http.send(request, stream=True, follow_redirects=False)) as response,
        ):
            try:
                return response, await read_json_object(response)
            except ResponseTooLarge as error:
                raise FetchError(str(error)) from None
            except InvalidResponse:
                return response, None
    except NonPublicAddress as error:
        raise FetchError(f"{url} was not asked: {error}, and private_hosts does not allow it") from None
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, UnicodeError) as error:
        raise FetchError(f"{url} did not answer ({type(error).__name__})") from None
