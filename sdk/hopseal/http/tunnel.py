"""A CONNECT tunnel to an IP address, with TLS verified against the request's host name."""

import base64
from collections.abc import Iterable
from typing import cast

import httpcore
import httpx

from hopseal.http.responses import get_tls_context


class TunnelTransport(httpx.AsyncHTTPTransport):
    """httpcore's own tunnel ignores `sni_hostname`, so it would verify the certificate against the IP address."""

    def __init__(self, proxy: httpx.Proxy) -> None:
        super().__init__(verify=get_tls_context())
        # httpx has no parameter for the network backend.
        self._pool = httpcore.AsyncConnectionPool(
            ssl_context=get_tls_context(),
            max_connections=None,
            max_keepalive_connections=0,
            network_backend=_TunnelBackend(proxy),
        )


class _TunnelBackend(httpcore.AsyncNetworkBackend):
    def __init__(self, proxy: httpx.Proxy) -> None:
        self._proxy = proxy

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[httpcore.SOCKET_OPTION] | None = None,
    ) -> httpcore.AsyncNetworkStream:
        authority = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}").encode()
        headers = [(b"Host", authority)]
        if credentials := self._proxy.raw_auth:
            headers.append((b"Proxy-Authorization", b"Basic " + base64.b64encode(b":".join(credentials))))
        proxy_url = self._proxy.url
        url = httpcore.URL(scheme=proxy_url.raw_scheme, host=proxy_url.raw_host, port=proxy_url.port, target=authority)
        timeouts = dict.fromkeys(("connect", "read", "write"), timeout)
        connection = httpcore.AsyncHTTPConnection(
            url.origin, ssl_context=get_tls_context() if url.scheme == b"https" else None
        )
        response = await connection.handle_async_request(
            httpcore.Request("CONNECT", url, headers=headers, extensions={"timeout": timeouts})
        )
        if not 200 <= response.status < 300:  # RFC 9110 §9.3.6
            await connection.aclose()
            raise httpcore.ConnectError(f"the proxy responded to CONNECT with status {response.status}")
        return cast(httpcore.AsyncNetworkStream, response.extensions["network_stream"])
