"""Bounds on what requests can make the agent hold and parse."""

import asyncio
import contextlib
import time
from collections import defaultdict

from hopseal.server.asgi import App, Message, Receive, Scope, Send
from hopseal.server.verifier import RequestRejected
from hopseal.wire import json_limits

LARGE_BODY_BYTES = 256 * 1024
MAX_LARGE_UPLOADS_PER_AGENT = 2
UPLOAD_IDLE_TIMEOUT_SECONDS = 30
IDLE_CHECK_SECONDS = 0.25
MAX_PROCESSING_SECONDS = 5


class RequestLimiter:
    """Reads each body before a2a-sdk does, which would accept any size.

    Parsing and copying a large message blocks the event loop. So large bodies are processed one at a time, and each is
    followed by an equal time in which only small requests run.
    """

    def __init__(self, app: App) -> None:
        self._app = app
        self._upload_slots = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(MAX_LARGE_UPLOADS_PER_AGENT))
        self._processing_lock = asyncio.Lock()
        self._lock_release: asyncio.Task[None] | None = None  # The event loop holds only a weak reference.

    async def handle_request(self, scope: Scope, receive: Receive, send: Send, max_bytes: int) -> None:
        body = _BufferedBody(receive, max_bytes)
        await body.read_until(LARGE_BODY_BYTES)
        if body.is_disconnected:
            return
        if body.is_complete and body.size <= LARGE_BODY_BYTES:
            body.check_json_limits()
            await self._app(scope, body.receive, send)
            return
        async with self._upload_slots[scope["user"].calling_agent]:
            await body.read_until(max_bytes)
            if body.is_disconnected:
                return
            await self._processing_lock.acquire()
        await self._process_large_body(scope, body, send)

    async def _process_large_body(self, scope: Scope, body: _BufferedBody, send: Send) -> None:
        has_finished = asyncio.Event()
        self._lock_release = asyncio.create_task(self._release_lock_after_processing(has_finished))
        try:
            await asyncio.sleep(0)
            body.check_json_limits()
            await self._app(scope, body.receive, send)
        finally:
            has_finished.set()

    async def _release_lock_after_processing(self, has_finished: asyncio.Event) -> None:
        """Processing is also over once the event loop is mostly idle, as when the executor waits for a model."""
        started_at, busy_seconds = time.thread_time(), 0.0
        try:
            while not has_finished.is_set() and busy_seconds < MAX_PROCESSING_SECONDS:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(has_finished.wait(), IDLE_CHECK_SECONDS)
                earlier_busy_seconds, busy_seconds = busy_seconds, time.thread_time() - started_at
                if busy_seconds - earlier_busy_seconds < IDLE_CHECK_SECONDS / 4:
                    break
            await asyncio.sleep(min(busy_seconds, MAX_PROCESSING_SECONDS))
        finally:
            self._processing_lock.release()


class _BufferedBody:
    def __init__(self, receive: Receive, max_bytes: int) -> None:
        self.size = 0
        self.is_complete = False
        self.is_disconnected = False  # a2a-sdk would log that as an unhandled exception.
        self._receive, self._max_bytes = receive, max_bytes
        self._messages: list[Message] = []

    async def read_until(self, size: int) -> None:
        """Read to the end of the body, or until more than `size` bytes are buffered."""
        while not self.is_complete and self.size <= size:
            try:
                # A stalled upload must not keep its slot. The first read holds none, and usually completes the body.
                async with asyncio.timeout(UPLOAD_IDLE_TIMEOUT_SECONDS if self._messages else None):
                    message = await self._receive()
            except TimeoutError:
                description = f"No part of the body arrived for {UPLOAD_IDLE_TIMEOUT_SECONDS} s."
                raise RequestRejected(408, "invalid_request", description) from None
            self._messages.append(message)
            self.size += len(message.get("body", b""))
            self.is_disconnected = message["type"] == "http.disconnect"
            self.is_complete = not message.get("more_body")
            if self.size > self._max_bytes:
                raise RequestRejected(413, "invalid_request", f"The body is larger than {self._max_bytes} bytes.")

    def check_json_limits(self) -> None:
        try:
            json_limits.check_json_limits(
                b"".join(message.get("body", b"") for message in self._messages), name="The body"
            )
        except json_limits.JsonLimitExceeded as error:
            raise RequestRejected(400, "invalid_request", f"{error}.") from None

    async def receive(self) -> Message:
        return self._messages.pop(0) if self._messages else await self._receive()
