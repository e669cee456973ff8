"""Serves an ASGI app on loopback in the running event loop, and creates HTTP clients for it."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx
import uvicorn
from starlette.types import ASGIApp

from hopseal.http.responses import get_tls_context


def create_client(**options: Any) -> httpx.AsyncClient:
    """Creates an HTTP client that ignores proxy environment variables. `options` go to `httpx.AsyncClient`."""
    return httpx.AsyncClient(timeout=30, trust_env=False, verify=get_tls_context(), **options)


def bind_socket(port: int = 0) -> socket.socket:
    """Reserves a loopback port, so that its URL can be written to a config before the server starts."""
    server_socket = socket.socket(proto=socket.IPPROTO_TCP)  # asyncio sets TCP_NODELAY only if proto is explicit.
    server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server_socket.bind(("127.0.0.1", port))
    return server_socket


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.shutdown_requested = asyncio.Event()

    async def main_loop(self) -> None:
        """Returns as soon as shutdown is requested. uvicorn polls every 0.1 s, which would delay each test."""
        tick_task = asyncio.create_task(super().main_loop())
        try:
            await self.shutdown_requested.wait()
        finally:
            tick_task.cancel()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The embedding program handles signals.


@contextlib.asynccontextmanager
async def serve_app(app: ASGIApp, server_socket: socket.socket, **options: Any) -> AsyncIterator[None]:
    """Serves `app` on `server_socket` for the duration of the block. `options` go to `uvicorn.Config`."""
    server = _Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=1, **options))
    task = asyncio.create_task(server.serve([server_socket]))
    while not server.started and not task.done():  # noqa: ASYNC110 - uvicorn offers no event to wait for.
        await asyncio.sleep(0.005)
    try:
        yield
    finally:
        server.should_exit = True
        server.shutdown_requested.set()
        await task
