"""SSRF protection: requests to untrusted URLs connect only to public addresses."""

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable

import httpx

from hopseal.http.client_factory import ORIGINAL_URL_EXTENSION, RoutingTransport

Resolver = Callable[[str], Awaitable[list[str]]]

_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class NonPublicAddress(httpx.TransportError):
    """The URL is not https, or its host resolves to an address that is not public."""


async def resolve_host(host: str) -> list[str]:
    address_infos = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in address_infos))


def _is_public_address(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        embedded_address = address.ipv4_mapped or address.sixtofour
        if address in _NAT64:
            embedded_address = ipaddress.IPv4Address(int(address) & 0xFFFFFFFF)
        if embedded_address:
            return _is_public_address(str(embedded_address))
        if address.is_site_local:
            return False
    return address.is_global and not address.is_multicast and not address.is_reserved


class PublicTransport(httpx.AsyncBaseTransport):
    """Sends only over https, and connects to the address that it validated, which prevents DNS rebinding."""

    def __init__(self, resolver: Resolver = resolve_host, transport: httpx.AsyncBaseTransport | None = None) -> None:
        self._resolver = resolver
        # The pool is keyed by address, so a reused connection could serve a host that its certificate does not cover.
        self._transport = transport or RoutingTransport(httpx.Limits(max_keepalive_connections=0))

    async def resolve_public_addresses(self, url: httpx.URL) -> list[str]:
        if url.scheme != "https" or not url.host or url.userinfo:
            raise NonPublicAddress("the URL is not https, or holds a user name")
        try:
            addresses = await self._resolver(url.raw_host.decode())
        except OSError, UnicodeError:
            raise httpx.ConnectError("the host name does not resolve") from None
        if not addresses or not all(map(_is_public_address, addresses)):
            raise NonPublicAddress("the host's address is not public")
        return addresses

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        *other_addresses, last_address = await self.resolve_public_addresses(request.url)
        for address in other_addresses:
            try:
                return await self._send_to_address(request, address)
            except httpx.ConnectError, httpx.ConnectTimeout:
                continue
        return await self._send_to_address(request, last_address)

    async def _send_to_address(self, request: httpx.Request, address: str) -> httpx.Response:
        pinned_request = httpx.Request(
            request.method,
            request.url.copy_with(host=address),
            headers=request.headers,
            stream=request.stream,
            extensions={
                **request.extensions,
                "sni_hostname": request.url.raw_host.decode(),
                ORIGINAL_URL_EXTENSION: request.url,
            },
        )
        return await self._transport.handle_async_request(pinned_request)

    async def aclose(self) -> None:
        await self._transport.aclose()
