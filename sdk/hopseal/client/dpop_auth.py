"""`HopAuth`: adds a hop and a DPoP proof to each request to one callee."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterable, Mapping
from typing import Any, Self

import httpx

from hopseal.client.agent import Agent
from hopseal.errors import BrokerError, HopsealError
from hopseal.http import trace_context
from hopseal.threads import run_on_loop
from hopseal.wire import urls
from hopseal.wire.dpop import make_proof
from hopseal.wire.scopes import format_requested_scope
from hopseal.wire.tokens import Receipt

GrantBuilder = Callable[[], Awaitable[dict[str, str]]]  # Returns a hop's token request, without its target.

RENEWAL_MARGIN_SECONDS = 10  # An older hop could expire in transit, or before the callee exchanges it for a lease.
MAX_ATTEMPTS = 10  # Redirects, a nonce challenge and a renewal each use one attempt.
MAX_CONCURRENT_REVOCATIONS = 8


class HopAuth(httpx.Auth):
    """An `httpx.Auth` that requests hops for the callee at `url`, and sends them only to `url` and URLs below it.

    With `loop`, hops are requested and revoked on that event loop, from any thread. `on_issue` is awaited after
    each new hop is recorded, and before it is used.
    """

    def __init__(
        self,
        agent: Agent,
        build_grant: GrantBuilder,
        url: str,
        scopes: Iterable[str] | None = None,
        *,
        loop: asyncio.AbstractEventLoop | None = None,
        on_issue: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.agent = agent
        self.url = urls.require_secure(url, name="the callee's URL")
        self._scope = format_requested_scope(scopes)
        self.issued: list[str] = []  # The hops that are not yet revoked.
        self.receipts: dict[str, Receipt] = {}  # The broker's final receipts for the revoked hops, by ID.
        self.card_pin: str | None = None  # The digest of the callee's pin, as of the current hop.
        self.revocation: asyncio.Task[None] | None = None  # Retries a revocation that the broker did not confirm.
        self._build_grant = build_grant
        self._loop = loop
        self._on_issue = on_issue
        self._revoked_hops: list[str] = []
        self._token = ""
        self._renew_at = 0.0
        self._is_bearer = False
        self._lock = asyncio.Lock()

    def _set_current_hop(self, response: Mapping[str, Any]) -> None:
        """Make the hop in the token response `response` the current one."""
        self._token = response["access_token"]
        self._renew_at = time.time() + response["expires_in"] - RENEWAL_MARGIN_SECONDS
        self.issued.append(self._token)
        self._is_bearer = response["token_type"] == "Bearer"
        self.card_pin = response.get("card_pin")

    def _include_hops_of(self, earlier_auth: HopAuth) -> None:
        """Add the hops and receipts of an earlier delegation of the same task or message."""
        self.issued += [hop for hop in earlier_auth.issued if hop not in self.issued]
        self._revoked_hops += [hop for hop in earlier_auth._revoked_hops if hop not in self._revoked_hops]
        self.receipts |= earlier_auth.receipts

    def _serialize(self) -> list[Any]:
        # Revoked hops are included, because the broker lists receipts by hop. Revoking one again changes nothing.
        hops = [*self._revoked_hops, *self.issued]
        return [self.url, self._scope, hops, self._token, self._renew_at, self.card_pin, self._is_bearer]

    @classmethod
    def _deserialize(cls, agent: Agent, build_grant: GrantBuilder, saved: list[Any]) -> Self:
        url, scope, hops, token, renew_at, card_pin, is_bearer = saved
        auth = cls(agent, build_grant, url, scope or None)
        auth.issued = hops
        auth.card_pin = card_pin
        auth._token = token
        auth._renew_at = renew_at
        auth._is_bearer = is_bearer
        if auth._token and auth._token not in auth.issued:  # Format 1 omits a hop from the list once it is revoked.
            auth.issued.append(auth._token)
        return auth

    async def token(self) -> str:
        """Get the current hop, requesting a new one if it is about to expire.

        Returns:
            The access token.

        Raises:
            BrokerError: The broker did not issue a hop.
            BrokerUnavailable: The broker sent no usable response.
        """
        return await run_on_loop(self._loop or asyncio.get_running_loop(), self._get_current_hop)

    async def revoke(self) -> None:
        """Revoke every issued hop, with the tokens that the callee derived from it, and record the receipts."""
        await run_on_loop(self._loop or asyncio.get_running_loop(), self._revoke_issued_hops)

    async def _get_current_hop(self) -> str:
        async with self._lock:
            if time.time() >= self._renew_at:
                self._set_current_hop(await self._request_hop())
                try:
                    if self._on_issue:
                        await self._on_issue()
                except BaseException:
                    self._renew_at = 0
                    raise
            return self._token

    async def _request_hop(self) -> dict[str, Any]:
        target = {"resource": self.url, "scope": self._scope}
        grant = await self._build_grant()
        try:
            return await self.agent._broker.post("token_endpoint", grant | target)
        except BrokerError as error:
            if error.code != "invalid_grant" or "reason" in error.answer:
                raise
            # A lease can expire in transit, as when the host is suspended. Building the grant again renews it.
            renewed_grant = await self._build_grant()
            if renewed_grant == grant:
                raise
            return await self.agent._broker.post("token_endpoint", renewed_grant | target)

    async def _revoke_issued_hops(self) -> None:
        async with self._lock:
            self._renew_at = 0
            while self.issued:
                revocations = map(self._revoke_hop, self.issued[:MAX_CONCURRENT_REVOCATIONS])
                for outcome in await asyncio.gather(*revocations, return_exceptions=True):
                    if outcome is not None:
                        raise outcome

    async def _revoke_hop(self, hop: str) -> None:
        receipts = await self.agent._broker.revoke_and_list_receipts(hop)
        self.receipts |= {receipt.id: receipt for receipt in receipts}
        self.issued.remove(hop)
        self._revoked_hops.append(hop)

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        if not urls.is_within(str(request.url), self.url):
            raise HopsealError(f"A token for {self.url} goes only to that URL and to those below it.")
        await request.aread()  # Buffers the body, because the request may be sent again.
        if "traceparent" not in request.headers:
            request.headers.update(trace_context.build_trace_headers())
        nonce = None
        is_renewed = False
        for _ in range(MAX_ATTEMPTS):
            credentials = await self._build_credential_headers(request, nonce)
            request.headers.update(credentials)
            request.stream = _CredentialRemovingBody(request.content, request.headers)
            response = yield request
            request.headers.update(credentials)  # Redirects are done, so restore the headers that were sent.
            challenge = response.headers.get("WWW-Authenticate", "")
            if response.status_code != 401:
                return
            if response.request is not request:  # The client followed a redirect, without credentials.
                request = response.request
                if not urls.is_within(str(request.url), self.url):
                    return
                await request.aread()
            elif self._is_bearer:
                return
            elif 'error="use_dpop_nonce"' in challenge and nonce != response.headers.get("DPoP-Nonce"):  # RFC 9449 §9
                nonce = response.headers.get("DPoP-Nonce")
            elif 'error="invalid_token"' in challenge and not is_renewed:  # A saved hop may have been revoked since.
                self._renew_at = 0
                is_renewed = True
            else:
                return

    def sync_auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response]:
        raise HopsealError("Hopseal signs requests only for httpx.AsyncClient.")

    async def _build_credential_headers(self, request: httpx.Request, nonce: str | None) -> dict[str, str]:
        token = await self.token()
        if self._is_bearer:  # The broker's config says that this callee accepts only Bearer tokens.
            return {"Authorization": f"Bearer {token}"}
        proof = make_proof(self.agent.key, request.method, str(request.url), token=token, nonce=nonce)
        return {"Authorization": f"DPoP {token}", "DPoP": proof}


class HopsByMessage(dict[tuple[str, str], HopAuth]):
    """Hops by callee URL and `messageId`. A resent message joins the original task, which runs under the first hop."""

    def link_attempt(self, auth: HopAuth, message_id: str) -> None:
        earlier_auth = self.get((auth.url, message_id))
        if earlier_auth:
            auth._include_hops_of(earlier_auth)
        self[auth.url, message_id] = auth


class _CredentialRemovingBody(httpx.ByteStream):
    """Removes the credentials from a request once its headers are on the wire, which is before its body is read.

    httpx follows a redirect below the auth flow, with a copy of the request's headers. That would repeat a single-use
    proof, and send the token to any path of the same origin.
    """

    def __init__(self, content: bytes, headers: httpx.Headers) -> None:
        super().__init__(content)
        self._headers = headers

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._headers.pop("Authorization", None)
        self._headers.pop("DPoP", None)
        return super().__aiter__()
