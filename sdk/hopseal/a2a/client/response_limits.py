"""Limits the size and JSON complexity of a callee's responses before a2a-sdk parses them."""

from collections.abc import AsyncIterator
from typing import cast

import httpx

from hopseal.a2a.client.buffering import detect_stalled_event
from hopseal.a2a.client.legacy_file_bytes import normalize_file_bytes
from hopseal.a2a.compatibility import parse_sse_stream
from hopseal.errors import DelegationFailed
from hopseal.http.responses import ResponseCompressed, ResponseTooLarge, iter_limited_bytes
from hopseal.wire import json_limits

# A task includes the messages that were sent to it, so these are higher than the limits on a request.
MAX_BYTES = 64 * 1024 * 1024
MAX_DEPTH = 2 * json_limits.MAX_DEPTH
MAX_VALUES = 4 * json_limits.MAX_VALUES


class ResponseRejected(DelegationFailed):
    """The callee's response exceeds a limit or is malformed."""


def apply_response_limits(http: httpx.AsyncClient, url: str, *, is_v0_3: bool = False) -> None:
    async def wrap_response_stream(response: httpx.Response) -> None:
        try:
            size_limited = httpx.Response(200, stream=_SizeLimitedStream(response, url))
        except ResponseCompressed:
            message = f"The response from {url} is compressed, despite Accept-Encoding: identity."
            raise ResponseRejected(message) from None
        response.stream = _ValidatedStream(size_limited, response.headers, url, is_v0_3=is_v0_3)

    http.headers["Accept-Encoding"] = "identity"
    http.event_hooks = {"response": [wrap_response_stream]}


def _is_event_stream(headers: httpx.Headers) -> bool:
    return "text/event-stream" in headers.get("Content-Type", "").lower()


class _SizeLimitedStream(httpx.AsyncByteStream):
    def __init__(self, response: httpx.Response, url: str) -> None:
        self._source, self._url = cast(httpx.AsyncByteStream, response.stream), url
        self._chunks = iter_limited_bytes(response, MAX_BYTES)
        self._has_events = _is_event_stream(response.headers)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in detect_stalled_event(self._chunks) if self._has_events else self._chunks:
                yield chunk
        except ResponseTooLarge:
            raise ResponseRejected(f"The response from {self._url} is larger than {MAX_BYTES} bytes.") from None

    async def aclose(self) -> None:
        await self._source.aclose()


class _ValidatedStream(httpx.AsyncByteStream):
    def __init__(self, source: httpx.Response, headers: httpx.Headers, url: str, *, is_v0_3: bool) -> None:
        self._source = source
        self._url = url
        self._is_v0_3 = is_v0_3
        self._has_events = _is_event_stream(headers)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if not self._has_events:
            yield self._validate_json(await self._source.aread())
            return
        # Each event is serialized again, so that a2a-sdk parses only data that has been validated.
        async for name, data in parse_sse_stream(self._source):
            lines = self._validate_json(data.encode()).replace(b"\n", b"\ndata: ")
            yield b"event: %b\ndata: %b\n\n" % (name.encode(), lines)

    async def aclose(self) -> None:
        await self._source.aclose()

    def _validate_json(self, text: bytes) -> bytes:
        try:
            json_limits.check_json_limits(
                text, depth=MAX_DEPTH, values=MAX_VALUES, name=f"The response from {self._url}"
            )
        except json_limits.JsonLimitExceeded as error:
            raise ResponseRejected(f"{error}.") from None
        return normalize_file_bytes(text) if self._is_v0_3 else text
