"""Pads an A2A event stream, to flush a proxy that forwards only full buffers.

nginx removes `X-Accel-Buffering` from the response that it forwards, so a second nginx buffers the stream.
"""

import asyncio
from collections.abc import Callable

from hopseal.server.asgi import Message, Scope, get_header_values
from hopseal.wire.constants import CONSENT_EXTENSION

PADDING_DELAY_SECONDS = 0.5  # Also bounds the cost: a burst of events shares one padding.
PADDING = b":" + b" " * 16 * 1024 + b"\n\n"  # An SSE comment. nginx's default buffer is one memory page.

_EVENT_TERMINATORS = (b"\n\n", b"\n\r\n", b"\r\r")


class StreamPadder:
    """Writes a comment after the events of an A2A stream. An idle stream, or a plain service's, gets none."""

    def __init__(self, scope: Scope, write: Callable[[Message], None]) -> None:
        self._write = write
        self._is_a2a = bool(get_header_values(scope, b"a2a-version"))
        self._is_between_events = True
        self._has_unpadded_event = False
        self._timer: asyncio.TimerHandle | None = None

    def observe_body(self, body: bytes) -> None:
        """Schedule padding if needed. Call this with each chunk of the response body, after queueing it."""
        if not body:
            return
        # A 0.3 client may send no version, and then a notice identifies the stream.
        self._is_a2a = self._is_a2a or CONSENT_EXTENSION.encode() in body
        self._has_unpadded_event |= b"data:" in body
        self._is_between_events = body.endswith(_EVENT_TERMINATORS)
        if self._is_a2a and self._has_unpadded_event and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(PADDING_DELAY_SECONDS, self._write_padding)

    def cancel_padding(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _write_padding(self) -> None:
        self._timer = None
        if self._is_between_events:  # Otherwise the event's next chunk starts the timer again.
            self._has_unpadded_event = False
            self._write({"type": "http.response.body", "body": PADDING, "more_body": True})
