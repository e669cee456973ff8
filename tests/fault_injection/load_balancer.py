"""A stateless load balancer without health checks, which sometimes disconnects from a replica early."""

import asyncio

import httpx
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tests.support.oauth_client import OAuthClient

DISCONNECT_RATE = 0.03


class LoadBalancer(httpx.AsyncHTTPTransport):
    def __init__(self, replicas, history, random):
        super().__init__(limits=httpx.Limits(max_connections=None))
        self._replicas = replicas
        self._history = history
        self._random = random

    async def handle_async_request(self, request):
        url = request.url.copy_with(host="127.0.0.1", port=self._random.choice(self._replicas).port)
        read_timeout = self._random.uniform(0.001, 0.02) if self._random.random() < DISCONNECT_RATE else 60
        extensions = {"timeout": {"read": read_timeout}}
        routed_request = httpx.Request(
            request.method, url, headers=request.headers, content=request.content, extensions=extensions
        )
        try:
            response = await super().handle_async_request(routed_request)
            await response.aread()
        except httpx.ReadTimeout:
            self._history.counts["disconnects"] += 1
            raise
        except httpx.ReadError, httpx.RemoteProtocolError:
            self._history.counts["aborted by a kill"] += 1
            raise
        if response.status_code == 503 and response.headers.get("Retry-After", "").isdigit():
            self._history.counts["503"] += 1
        elif response.is_server_error:
            self._history.server_errors.append(f"{url.path} returned {response.status_code}: {response.text[:200]}")
        return response


class ReverseProxy:
    """An ASGI app that exposes `load_balancer` to other processes. It returns 502 if the replica does not respond."""

    def __init__(self, load_balancer):
        self._load_balancer = load_balancer

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        try:
            body = await request.body()
        except ClientDisconnect:
            return
        forwarding = asyncio.create_task(self._forward_request(request, body))
        disconnection = asyncio.create_task(receive())
        try:
            await asyncio.wait([forwarding, disconnection], return_when=asyncio.FIRST_COMPLETED)
            if forwarding.done():
                await forwarding.result()(scope, receive, send)
        finally:
            forwarding.cancel()
            disconnection.cancel()

    async def _forward_request(self, request, body):
        upstream_request = httpx.Request(request.method, str(request.url), headers=request.headers.raw, content=body)
        try:
            upstream_response = await self._load_balancer.handle_async_request(upstream_request)
        except httpx.TransportError:
            return Response(status_code=502)
        response = Response(upstream_response.content, upstream_response.status_code)
        response.raw_headers += [
            (name, value)
            for name, value in upstream_response.headers.raw
            if name.lower() not in (b"connection", b"content-encoding", b"content-length", b"transfer-encoding")
        ]
        return response


class BalancedOAuthClient(OAuthClient):
    def __init__(self, broker, provider, load_balancer):
        super().__init__(broker, provider)
        self._load_balancer = load_balancer

    async def send(self, request, **_):
        return await self._load_balancer.handle_async_request(request)
