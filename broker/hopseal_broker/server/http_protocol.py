"""Limits on a request's header size and read time, which uvicorn's httptools protocol does not enforce."""

import asyncio
import json
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from hopseal_broker.errors import InvalidRequest
from hopseal_broker.observability import metrics

MAX_HEAD_BYTES = 64 * 1024
REQUEST_READ_TIMEOUT_SECONDS = 30


class BoundedProtocol(HttpToolsProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._remaining_head_bytes = MAX_HEAD_BYTES  # Covers the request line, headers and trailers.
        self._is_reading_request = False
        self._read_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_read_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._is_reading_request = True
        while data and not self.transport.is_closing():
            chunk = data[: self._remaining_head_bytes]
            data = data[self._remaining_head_bytes :]
            self._remaining_head_bytes -= len(chunk)
            super().data_received(chunk)
            if self._remaining_head_bytes == 0:
                self._reject_request(431, f"The request's line and headers are over {MAX_HEAD_BYTES} bytes.")
        if self._is_reading_request and self._read_timer is None:
            description = f"The request took over {REQUEST_READ_TIMEOUT_SECONDS} s to arrive."
            self._read_timer = self.loop.call_later(
                REQUEST_READ_TIMEOUT_SECONDS, self._reject_request, 408, description
            )

    def on_body(self, body: bytes) -> None:
        self._remaining_head_bytes = min(self._remaining_head_bytes + len(body), MAX_HEAD_BYTES)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._remaining_head_bytes = MAX_HEAD_BYTES
        self._is_reading_request = False
        self._cancel_read_timer()
        super().on_message_complete()

    def _cancel_read_timer(self) -> None:
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None

    def _reject_request(self, status: int, description: str) -> None:
        metrics.REJECTIONS.labels("invalid_request", "").inc()
        is_responding = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if not is_responding and not self.transport.is_closing():
            body = json.dumps(InvalidRequest(description).build_body())
            headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(STATUS_LINE[status] + f"{headers}\r\n\r\n{body}".encode())
        self.transport.close()
