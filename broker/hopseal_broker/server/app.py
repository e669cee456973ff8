"""The broker as an ASGI application."""

import time
from urllib.parse import unquote, urlsplit

from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from hopseal_broker import oauth
from hopseal_broker.broker import Broker
from hopseal_broker.observability import metrics, request_context
from hopseal_broker.pages.app import create_pages_app
from hopseal_broker.server import health


class App:
    """Dispatches API paths with one dictionary lookup, and all other paths to the pages app."""

    def __init__(self, broker: Broker) -> None:
        self._prefix = unquote(urlsplit(broker.config.issuer).path).rstrip("/")
        self._lifespan = Router(lifespan=lambda _: broker.run_background_tasks())
        self.use_broker(broker)

    def use_broker(self, broker: Broker) -> None:
        """Routes new requests to `broker`. Requests in flight complete with the previous one."""
        endpoints = oauth.create_endpoints(broker) | {
            "/health/live": health.LivenessEndpoint(broker),
            "/health/ready": health.ReadinessEndpoint(broker),
        }
        # RFC 8414 §3.1 puts an issuer's path after the well-known name.
        endpoints |= {path + self._prefix: endpoint for path, endpoint in endpoints.items() if ".well-known" in path}
        self._pages = create_pages_app(broker)
        self._endpoints = endpoints
        self.broker = broker
        self._latencies = {path: metrics.LATENCY.labels(path) for path in (*endpoints, "pages")}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._lifespan(scope, receive, send)  # It has no routes, so it also rejects WebSockets.
            return
        # A proxy may forward the issuer's path prefix or strip it.
        if self._prefix and f"{scope['path']}/".startswith(f"{self._prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(self._prefix) or "/"}
        context = request_context.start_request_context(scope)
        started_at = time.perf_counter()
        endpoint = self._endpoints.get(scope["path"])
        await (endpoint or self._pages)(scope, receive, send)
        if not context.is_long_poll:
            self._latencies[scope["path"] if endpoint else "pages"].observe(time.perf_counter() - started_at)
