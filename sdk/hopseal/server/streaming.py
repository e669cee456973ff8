"""Terminates a streaming response when its hop is revoked, its chain expires or its reader is too slow."""

import asyncio
from collections.abc import Callable

from hopseal.client.token_source import TokenSource
from hopseal.server.asgi import App, Message, Receive, Scope, Send
from hopseal.server.stream_padding import StreamPadder

MAX_BACKLOG_BYTES = 8 * 1024 * 1024
FLUSH_TIMEOUT_SECONDS = 10


class Backlog:
    """Buffers outgoing events without backpressure. In a2a-sdk's queue, each would retain a copy of its task."""

    def __init__(self, send: Send) -> None:
        self.size_bytes = 0
        self._queue: asyncio.Queue[Message] = asyncio.Queue()
        self.writer = asyncio.create_task(self._write_messages(send))

    def add_message(self, message: Message) -> None:
        self.size_bytes += len(message.get("body", b""))
        self._queue.put_nowait(message)

    def discard_pending(self) -> None:
        while not self._queue.empty():
            self.size_bytes -= len(self._queue.get_nowait().get("body", b""))

    async def _write_messages(self, send: Send) -> None:
        while True:
            message = await self._queue.get()
            await send(message)
            self.size_bytes -= len(message.get("body", b""))
            if not message.get("more_body"):
                return


async def run_until_revoked(token_source: TokenSource, app: App, scope: Scope, receive: Receive, send: Send) -> None:
    """Run `app`, and cancel it if its response is streaming when the hop of `token_source` becomes invalid."""
    unwatch: Callable[[], None] | None = None
    backlog: Backlog | None = None
    padder: StreamPadder | None = None
    is_app_running = True

    async def forward_message(message: Message) -> None:
        nonlocal unwatch, backlog, padder
        headers = {name.lower(): value for name, value in message.get("headers", ())}
        is_streaming_start = "status" in message and b"content-length" not in headers
        is_unfinished = message.get("more_body", is_streaming_start)
        if is_unfinished and not unwatch:
            unwatch = token_source.watch(terminate_stream, is_stream=True)
        elif unwatch and not is_unfinished and backlog is None:  # A backlog stays watched until it has been written.
            unwatch()
        if backlog is None:
            await send(message)
            if headers.get(b"content-type", b"").startswith(b"text/event-stream"):
                backlog = Backlog(send)
                if headers.keys().isdisjoint({b"content-length", b"content-encoding"}):
                    padder = StreamPadder(scope, backlog.add_message)
        elif backlog.size_bytes > MAX_BACKLOG_BYTES:
            backlog.writer.cancel()
            terminate_stream()
        else:
            backlog.add_message(message)
            if padder:
                padder.observe_body(message.get("body", b""))
            await asyncio.sleep(0)  # Yield to the writer task.

    def terminate_stream() -> None:
        if backlog:
            backlog.discard_pending()
        if is_app_running:
            if not app_timeout.expired():
                app_timeout.reschedule(0)
        elif backlog:  # `app_timeout` has exited, and raises if it is rescheduled.
            backlog.writer.cancel()

    try:
        try:
            async with asyncio.timeout(None) as app_timeout:
                await app(scope, receive, forward_message)
        except TimeoutError:
            if not app_timeout.expired():
                raise
        finally:
            is_app_running = False
            if padder:
                padder.cancel_padding()
        # Only an event stream is closed normally. Any other truncated body must not appear complete to the client.
        if backlog:
            backlog.add_message({"type": "http.response.body", "body": b""})
            await asyncio.wait([backlog.writer], timeout=FLUSH_TIMEOUT_SECONDS)
    finally:
        if backlog:
            backlog.writer.cancel()
        if unwatch:
            unwatch()
