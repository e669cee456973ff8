"""The HTTP client for the broker: discovery, client authentication, retries, and verification of the broker's JWTs."""

import asyncio
import contextlib
import secrets
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from hopseal.client.approval_feed import ApprovalFeed
from hopseal.client.revocation_feed import RevocationFeed
from hopseal.errors import BrokerError, BrokerUnavailable
from hopseal.http import responses, trace_context
from hopseal.http.client_factory import REQUEST_TIMEOUT_SECONDS, create_agent_client
from hopseal.http.connection_pools import ConnectionPools
from hopseal.http.jwks_cache import RemoteKeySet
from hopseal.http.loop_local import LoopLocal
from hopseal.http.request_slots import RequestSlots
from hopseal.http.responses import FetchError, InvalidResponse
from hopseal.wire import constants, jose, json_limits, urls
from hopseal.wire.dpop import make_proof
from hopseal.wire.jose import Claims, InvalidToken, PrivateKey
from hopseal.wire.tokens import Notice, Receipt

RETRY_DELAYS = (0.1, 0.4, 1.5)
MAX_RETRY_WAIT_SECONDS = 10  # A longer Retry-After is left to the caller, in BrokerUnavailable.retry_after.
MAX_RETRY_AFTER_SECONDS = 3600
MAX_RESPONSE_BYTES = 16 * 1024 * 1024  # Exceeds a full page of receipts of jose.MAX_TOKEN_LENGTH each.
MAX_RESPONSE_DEPTH = json_limits.MAX_DEPTH + 1  # A directory entry wraps a pinned card in one more object.
ASSERTION_LIFETIME_SECONDS = 60
MAX_DECISION_LONG_POLLS = 64  # Further approvals wait on the approval feed from the start.

_DPOP_ENDPOINTS = ("token_endpoint", "approval_redemption_endpoint")
_ERRORS_BEFORE_SENDING = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_UNAVAILABLE_HINT = "Check that `hopseal serve` is running, and that HOPSEAL_ISSUER is its issuer exactly."


@dataclass(frozen=True, slots=True)
class _FailedAttempt:
    """A request that got neither a result nor a definitive OAuth error."""

    message: str
    may_have_taken_effect: bool
    retry_after: float = 0


class BrokerClient:
    """Sends one agent's requests to the broker at `issuer`."""

    def __init__(self, issuer: str, agent_id: str, key: PrivateKey) -> None:
        self._issuer = issuer
        self._agent_id = agent_id
        self._key = key
        self._http_clients = ConnectionPools(_create_http_client)
        self._request_slots = LoopLocal(RequestSlots)
        self._metadata: dict[str, Any] = {}
        self._dpop_nonce: str | None = None
        self._reset_key_caches()
        self.metadata_url = urls.build_well_known_url(issuer, "oauth-authorization-server")
        self.feed = RevocationFeed(self._poll_feed, self._reset_key_caches)
        self.approval_feeds = LoopLocal(lambda: ApprovalFeed(self._request_approval_feed))
        self.decision_poll_slots = threading.Semaphore(MAX_DECISION_LONG_POLLS)  # Only acquired without blocking.

    async def close_connections(self) -> None:
        await self._http_clients.aclose()

    async def get_endpoint_url(self, name: str) -> str:
        """Return the URL in the metadata member `name`, such as `token_endpoint`."""
        try:
            return await self._discover_endpoint(name)
        except FetchError as error:
            raise BrokerUnavailable(f"Could not discover the broker: {error}. {_UNAVAILABLE_HINT}") from None

    async def verify(self, token: str, typ: str) -> Claims:
        """Return the claims of `token`. Raise InvalidToken unless the broker signed it with the header `typ`."""
        jose.require_type(token, typ)
        keys = self._receipt_keys if typ == Receipt.typ else self._token_keys
        try:
            claims = await keys.verify(token)
        except FetchError as error:
            raise BrokerUnavailable(f"Could not get the broker's keys: {error}. {_UNAVAILABLE_HINT}") from None
        if claims.get("iss") != self._issuer:
            raise InvalidToken("has another issuer")
        return claims

    async def read_notice(self, jwt: str, chain_id: str) -> Notice:
        claims = await self.verify(jwt, Notice.typ)
        return Notice.from_claims(claims, jwt=jwt, chain_id=chain_id, now=time.time())

    async def read_receipt(self, jwt: str) -> Receipt:
        claims = await self.verify(jwt, Receipt.typ)
        return Receipt.from_claims(claims, jwt=jwt)

    async def revoke(self, token: str) -> None:
        await self.post("revocation_endpoint", {"token": token})

    async def revoke_and_list_receipts(self, token: str) -> list[Receipt]:
        """Revoke a hop, lease or auth_req_id, and return the final list of receipts below it."""
        return await self.fetch_receipts({"token": token, "revoke": "true"})

    async def fetch_receipts(self, form: Mapping[str, str]) -> list[Receipt]:
        """Return the verified receipts from every page that the receipts endpoint returns for `form`."""
        receipts: list[Receipt] = []
        cursor = ""
        while True:
            page = await self.post("receipts_endpoint", {**form, "cursor": cursor})
            try:
                receipts += [await self.read_receipt(jwt) for jwt in page["receipts"]]
            except InvalidToken as error:
                self._reset_key_caches()  # The broker may have rotated its keys since they were fetched.
                raise BrokerUnavailable(error.describe("receipt from the broker")) from None
            if not page["more"]:
                return receipts
            cursor = page["cursor"]

    async def post(
        self,
        endpoint: str,
        form: Mapping[str, str],
        *,
        is_repeatable: bool = True,
        wait: int = 0,
        delays: Iterable[float] | None = None,
    ) -> dict[str, Any]:
        """Send an authenticated request, with retries, and return the JSON response.

        Args:
            endpoint: The name of the endpoint in the broker's metadata.
            form: The request parameters. Empty values are omitted.
            is_repeatable: If false, retry only after an attempt that cannot have taken effect.
            wait: If not zero, long poll for this many seconds.
            delays: The seconds to sleep before each retry. The default is RETRY_DELAYS.

        Raises:
            BrokerError: The broker rejected the request.
            BrokerUnavailable: No attempt got a usable response.
        """
        remaining_delays = iter(RETRY_DELAYS if delays is None else delays)
        while True:
            result = await self._attempt_request(endpoint, form, wait)
            if not isinstance(result, _FailedAttempt):
                return result
            delay = next(remaining_delays, None)
            is_retry_safe = is_repeatable or not result.may_have_taken_effect
            if not is_retry_safe or delay is None or result.retry_after > MAX_RETRY_WAIT_SECONDS:
                raise BrokerUnavailable(result.message, retry_after=result.retry_after)
            await asyncio.sleep(max(delay, result.retry_after))

    async def _attempt_request(
        self, endpoint: str, form: Mapping[str, str], wait: int
    ) -> dict[str, Any] | _FailedAttempt:
        try:
            async with contextlib.nullcontext() if wait else self._request_slots.get().reserve_slot():
                response = await self._send_request(endpoint, form, wait)
                self._dpop_nonce = response.headers.get("DPoP-Nonce", self._dpop_nonce)
                if response.status_code == 400 and b'"use_dpop_nonce"' in response.content:  # RFC 9449 §8
                    response = await self._send_request(endpoint, form, wait)
        except FetchError as error:
            return _FailedAttempt(self._describe_outage(f"Discovery failed: {error}."), may_have_taken_effect=False)
        except InvalidResponse as error:
            return _FailedAttempt(self._describe_outage(f"{error}."), may_have_taken_effect=True)
        except httpx.HTTPError as error:
            return _FailedAttempt(
                self._describe_outage(f"The request failed with {type(error).__name__}."),
                may_have_taken_effect=not isinstance(error, _ERRORS_BEFORE_SENDING),
            )
        # A 429 with a `reason` reports an approval limit, which the caller handles.
        is_rate_limited = response.status_code == 429 and b'"reason"' not in response.content
        if response.status_code >= 500 or is_rate_limited:
            return _FailedAttempt(
                self._describe_error_response(response),
                may_have_taken_effect=response.status_code not in (429, 503),
                retry_after=_parse_retry_after(response),
            )
        return _parse_oauth_response(response)

    async def _send_request(self, endpoint: str, form: Mapping[str, str], wait: int) -> httpx.Response:
        url = await self._discover_endpoint(endpoint)
        # Client assertions and DPoP proofs are single-use, so each attempt signs new ones.
        data = {name: value for name, value in form.items() if value}
        data["client_id"] = self._agent_id
        data["client_assertion_type"] = constants.JWT_ASSERTION
        data["client_assertion"] = self._sign_client_assertion()
        headers = trace_context.build_trace_headers()
        if endpoint in _DPOP_ENDPOINTS:
            headers["DPoP"] = make_proof(self._key, "POST", url, nonce=self._dpop_nonce)
        if not wait:
            return await self._http_clients.get(self._issuer).post(url, data=data, headers=headers)
        # A long poll gets its own client, because each open connection in a pool slows the pool's other requests.
        headers["Prefer"] = f"wait={wait}"
        async with _create_http_client(read_timeout=wait + REQUEST_TIMEOUT_SECONDS) as http_client:
            return await http_client.post(url, data=data, headers=headers)

    def _sign_client_assertion(self) -> str:
        now = int(time.time())
        claims = {  # RFC 7523 §3
            "iss": self._agent_id,
            "sub": self._agent_id,
            "aud": self._issuer,
            "iat": now,
            "exp": now + ASSERTION_LIFETIME_SECONDS,
            "jti": secrets.token_urlsafe(16),
        }
        return self._key.sign(claims, kid=self._key.public.thumbprint)

    async def _discover_endpoint(self, name: str) -> str:
        # A broker that lacked the endpoint may have been upgraded since.
        metadata = self._metadata if name in self._metadata else await self._fetch_document(self.metadata_url)
        issuer = metadata.get("issuer")
        if issuer != self._issuer:  # RFC 8414 §3.3
            raise FetchError(f"its issuer is {issuer!r}, but this agent is set to {self._issuer!r}")
        try:
            url = urls.require_secure(str(metadata.get(name)), name=f"its {name}")
        except ValueError as error:
            raise FetchError(str(error)) from None
        self._metadata = metadata
        return url

    async def _fetch_document(self, url: str) -> dict[str, Any]:
        return await responses.fetch_json(self._http_clients.get(self._issuer), url)

    async def _fetch_jwks(self, metadata_name: str) -> dict[str, Any]:
        return await self._fetch_document(await self._discover_endpoint(metadata_name))

    def _reset_key_caches(self) -> None:
        self._token_keys = RemoteKeySet(lambda: self._fetch_jwks("jwks_uri"))
        self._receipt_keys = RemoteKeySet(lambda: self._fetch_jwks("receipt_jwks_uri"))

    async def _poll_feed(self, position: Mapping[str, str], wait: int) -> dict[str, Any]:
        return await self.post("revocation_feed_endpoint", position, wait=wait, delays=())

    async def _request_approval_feed(self, form: Mapping[str, str], wait: int) -> dict[str, Any]:
        try:
            return await self.post("approval_feed_endpoint", form, wait=wait, delays=())
        except BrokerUnavailable:
            if self._metadata and "approval_feed_endpoint" not in self._metadata:  # Not an outage: polls still work.
                description = "The broker's metadata has no approval_feed_endpoint. Upgrade the broker."
                raise BrokerError({"error": "invalid_request", "error_description": description}) from None
            raise

    def _describe_outage(self, detail: str) -> str:
        return f"The broker at {self._issuer} is unavailable. {detail} {_UNAVAILABLE_HINT}"

    def _describe_error_response(self, response: httpx.Response) -> str:
        body = _parse_body(response)
        if body and "error" in body:
            code = str(body["error"])[:64]
            description = str(body.get("error_description", "no description"))[:300]
            return f"The broker at {self._issuer} answered {response.status_code} {code!a}: {description!a}"
        if response.status_code == 429:
            return (
                f"The broker at {self._issuer} answered 429 without OAuth JSON. "
                "Check the rate limit of any proxy in front of it."
            )
        return self._describe_outage(f"It answered {response.status_code}.")


def _create_http_client(*, read_timeout: float = REQUEST_TIMEOUT_SECONDS) -> httpx.AsyncClient:
    http_client = create_agent_client(read_timeout=read_timeout)
    responses.limit_response_size(http_client, MAX_RESPONSE_BYTES)
    return http_client


def _parse_retry_after(response: httpx.Response) -> float:
    """Return Retry-After in seconds. The header is a number of seconds or an HTTP date (RFC 9110 §10.2.3)."""
    value = response.headers.get("Retry-After", "").strip()
    try:
        seconds = int(value) if value.isdecimal() else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError, OverflowError:
        return 0
    return min(max(seconds, 0), MAX_RETRY_AFTER_SECONDS)


def _parse_body(response: httpx.Response) -> dict[str, Any] | None:
    """Return the body as a JSON object, or None if it is not one. An empty body is an empty object."""
    try:
        return responses.parse_json_object(response.content or b"{}", source="The broker", max_depth=MAX_RESPONSE_DEPTH)
    except InvalidResponse:
        return None


def _parse_oauth_response(response: httpx.Response) -> dict[str, Any]:
    body = _parse_body(response)
    if body is not None and response.is_success:
        return body
    if body and "error" in body:
        raise BrokerError(body)
    raise BrokerUnavailable(f"{response.url} answered {response.status_code} without OAuth JSON. Check any proxy.")
