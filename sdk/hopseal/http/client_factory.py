"""Creates the outbound HTTP clients, so that the same proxy and private-host rules apply to every request."""

from collections.abc import Collection
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx

from hopseal.http.proxies import parse_proxy, select_proxy
from hopseal.http.request_slots import RequestSlots, SlotLimitedClient
from hopseal.http.responses import get_tls_context
from hopseal.http.tunnel import TunnelTransport
from hopseal.wire import urls

REQUEST_TIMEOUT_SECONDS = 10
DEFAULT_LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=20)
# The pool is unlimited, because RequestSlots limits short requests. Servers commonly close a connection that has been
# idle for 5 s, so the client closes it first.
_AGENT_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=4)
# Set by a transport that replaced the URL's host with a validated address: NO_PROXY matches the original URL.
ORIGINAL_URL_EXTENSION = "hopseal_original_url"


class RoutingTransport(httpx.AsyncBaseTransport):
    """Selects the proxy for each request, including each redirect."""

    def __init__(self, limits: httpx.Limits = DEFAULT_LIMITS) -> None:
        self._limits = limits
        self._transports: dict[tuple[str | None, bool], httpx.AsyncBaseTransport] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        original_url = request.extensions.get(ORIGINAL_URL_EXTENSION)
        proxy_url = select_proxy(original_url or request.url)
        is_address_pinned = original_url is not None
        key = (proxy_url, is_address_pinned)
        if key not in self._transports:
            self._transports[key] = self._create_transport(proxy_url, is_address_pinned)
        return await self._transports[key].handle_async_request(request)

    def _create_transport(self, proxy_url: str | None, is_address_pinned: bool) -> httpx.AsyncBaseTransport:
        proxy = parse_proxy(proxy_url) if proxy_url else None
        if proxy and is_address_pinned:
            return TunnelTransport(proxy)
        return httpx.AsyncHTTPTransport(verify=get_tls_context(), limits=self._limits, proxy=proxy)

    async def aclose(self) -> None:
        for transport in list(self._transports.values()):
            await transport.aclose()


def create_client(
    transport: httpx.AsyncBaseTransport | None = None,
    *,
    timeout: httpx.Timeout | float = 5,
    store_cookies: bool = False,
    slots: RequestSlots | None = None,
) -> httpx.AsyncClient:
    """Pass a PublicTransport for untrusted URLs. Cookies are off by default, because users share a client."""
    cookies = None if store_cookies else CookieJar(DefaultCookiePolicy(allowed_domains=[]))
    client = SlotLimitedClient(
        transport=transport or RoutingTransport(), timeout=timeout, cookies=cookies, trust_env=False
    )
    client.slots = slots
    return client


def create_agent_transport() -> RoutingTransport:
    return RoutingTransport(_AGENT_LIMITS)


def create_agent_client(
    transport: RoutingTransport | None = None,
    *,
    read_timeout: float = REQUEST_TIMEOUT_SECONDS,
    slots: RequestSlots | None = None,
) -> httpx.AsyncClient:
    """Create a client with its own cookies, for an agent's requests. Without `transport`, it has its own pool."""
    timeout = httpx.Timeout(REQUEST_TIMEOUT_SECONDS, read=read_timeout)
    return create_client(transport or create_agent_transport(), timeout=timeout, store_cookies=True, slots=slots)


def select_client(
    url: str,
    private_hosts: Collection[str],
    unrestricted_client: httpx.AsyncClient,
    public_client: httpx.AsyncClient,
    *,
    issuer: str | None = None,
) -> httpx.AsyncClient:
    """Return `unrestricted_client` if the operator allows `url` a private address, and otherwise `public_client`.

    Args:
        url: The URL to request. Whoever controls its host name could point it at any address.
        private_hosts: The hosts that may have a private address.
        unrestricted_client: A client that connects to any address.
        public_client: A client with a PublicTransport.
        issuer: The provider whose metadata supplied `url`, or None for a URL from the config. The issuer's origin
            is allowed, whereas a loopback host is allowed only for a URL from the config.
    """
    try:
        host = httpx.URL(urls.require_secure(url)).host
    except ValueError, httpx.InvalidURL:
        return public_client
    is_trusted = urls.is_loopback(host) if issuer is None else urls.is_within(url, urls.get_origin(issuer))
    return unrestricted_client if is_trusted or host in private_hosts else public_client
