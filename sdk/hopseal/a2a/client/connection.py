"""A2A clients for one callee: authenticated, size-limited, and restricted to the interfaces of its verified card."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from weakref import WeakKeyDictionary

import httpx
from a2a.client import Client, ClientConfig, ClientFactory
from a2a.client.errors import A2AClientError
from a2a.types import AgentCard

from hopseal.a2a.client import card_resolver, response_limits
from hopseal.a2a.client.outgoing_messages import build_extension_headers
from hopseal.a2a.protocol import consent_extension, constants
from hopseal.a2a.protocol.constants import BINDINGS
from hopseal.client.agent import Agent
from hopseal.client.dpop_auth import HopAuth
from hopseal.errors import BrokerUnavailable, DelegationFailed, HopsealError
from hopseal.http.client_factory import create_agent_client
from hopseal.http.responses import FetchError

log = logging.getLogger(__name__)

READ_TIMEOUT_SECONDS = 10
MAX_RETRY_INTERVAL_SECONDS = 2

# By callee URL, what its latest verified card declared. The card cannot be fetched while the callee restarts.
_resume_declarations: WeakKeyDictionary[Agent, dict[str, bool]] = WeakKeyDictionary()


class CalleeUnreachable(DelegationFailed):
    """The callee did not respond, and a retry may succeed."""


class CalleeConnection:
    """Its context managers convert any exception that is raised in their block to a HopsealError."""

    def __init__(self, auth: HopAuth, *, has_task: bool, reconnect_timeout: float) -> None:
        self.auth = auth
        self.has_task = has_task
        self.reconnect_timeout = reconnect_timeout
        self.is_caller_resumable = False
        self.card: AgentCard | None = None
        self.extension_uris: set[str] = set()  # From all the messages that have been sent.

    @property
    def is_v0_3(self) -> bool:
        return self.card is not None and card_resolver.requires_v0_3(self.card, self.auth.url)

    @property
    def does_callee_resume(self) -> bool | None:
        """None if this process has not seen the callee's card."""
        if self.card is not None:
            return consent_extension.declares_resume(self.card)
        return _resume_declarations.get(self.auth.agent, {}).get(self.auth.url)

    @property
    def should_wait_for_callee(self) -> bool:
        """Without a card, nothing has been sent. An existing task or a resumable caller is then worth the wait."""
        if self.does_callee_resume is None:
            return self.has_task or self.is_caller_resumable
        return self.does_callee_resume

    async def retry_during_outage[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` for up to `reconnect_timeout` while a callee that resumes, or the broker, is unreachable."""
        deadline = None
        interval = 0.0
        while True:
            try:
                return await attempt()
            except (CalleeUnreachable, BrokerUnavailable) as error:
                # An unavailable broker fails the attempt before anything is sent to the callee.
                is_broker_outage = isinstance(error, BrokerUnavailable)
                if not (self.is_caller_resumable if is_broker_outage else self.should_wait_for_callee):
                    raise
                if deadline is None:
                    deadline = time.monotonic() + self.reconnect_timeout
                    log.warning("Retrying for up to %g s. %s", self.reconnect_timeout, error)
                if time.monotonic() >= deadline:
                    raise
            interval = min(interval * 2 + 0.05, MAX_RETRY_INTERVAL_SECONDS)
            await asyncio.sleep(interval)

    @contextlib.asynccontextmanager
    async def open_client(
        self, *, streaming: bool = False, read_timeout: float = READ_TIMEOUT_SECONDS
    ) -> AsyncIterator[Client]:
        async with self.open_http_client(streaming=streaming, read_timeout=read_timeout) as http:
            yield self.create_client(http, streaming=streaming)

    def create_client(self, http: httpx.AsyncClient, *, streaming: bool = False) -> Client:
        config = ClientConfig(httpx_client=http, streaming=streaming, supported_protocol_bindings=[*BINDINGS])
        allowed_card = card_resolver.filter_allowed_interfaces(self.card or AgentCard(), self.auth.url)
        return ClientFactory(config).create(allowed_card)

    @contextlib.asynccontextmanager
    async def open_http_client(
        self, *, streaming: bool = False, read_timeout: float = READ_TIMEOUT_SECONDS
    ) -> AsyncIterator[httpx.AsyncClient]:
        url = self.auth.url
        try:
            await self.auth.token()  # Send nothing to `url` until the broker has issued a hop for it.
            async with contextlib.AsyncExitStack() as stack:
                if streaming:
                    # A stream may last for minutes, and each connection in a pool slows every request through it.
                    http = await stack.enter_async_context(create_agent_client(read_timeout=read_timeout))
                else:
                    http = self.auth.agent._create_callee_client(url, read_timeout=read_timeout)
                if self.card is None:
                    self.card = await card_resolver.resolve_card(self.auth, http)
                    _resume_declarations.setdefault(self.auth.agent, {})[url] = bool(self.does_callee_resume)
                http.auth = self.auth
                response_limits.apply_response_limits(http, url, is_v0_3=self.is_v0_3)
                http.headers.update(build_extension_headers(self._list_extension_uris(self.card)))
                http.headers["Prefer"] = constants.WAIT_PREFERENCE
                yield http
        except HopsealError:
            raise
        except Exception as error:  # A callee can send anything, and a2a-sdk raises many types for it.
            card_resolver.evict_card(self.auth)  # Its card may have changed.
            raise _convert_error(url, error) from None

    def _list_extension_uris(self, card: AgentCard) -> list[str]:
        uris = sorted(self.extension_uris)
        if self.has_task:
            # A resumed task was started with the required extensions, possibly by another process.
            uris.extend(extension.uri for extension in card.capabilities.extensions if extension.required)
        return uris


def _convert_error(url: str, error: Exception) -> DelegationFailed:
    if isinstance(error.__cause__, httpx.HTTPStatusError):
        response = error.__cause__.response
        if response.status_code in (401, 403):
            challenge = response.headers.get("WWW-Authenticate", "").partition(", algs=")[0]
            return DelegationFailed(f"{url} rejected the call: {challenge[:400]!r}")
        if response.status_code in (400, 413):
            body = response.content[:400].decode(errors="replace")
            return DelegationFailed(f"{url} rejected the call: {body!r}")
    error_class = CalleeUnreachable if isinstance(error, A2AClientError | FetchError) else DelegationFailed
    hint = "Check that the agent is running there, and read its log"
    return error_class(f"The call to {url} failed with {type(error).__name__}: {str(error)[:300]!r}. {hint}.")
