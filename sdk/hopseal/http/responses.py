"""Reads other servers' responses, with limits on size, JSON depth and time."""

import asyncio
import functools
from collections.abc import AsyncIterator
from typing import Any, cast

import httpx

from hopseal.http.request_slots import reserve_stream_slot
from hopseal.wire import json_limits

MAX_DOCUMENT_BYTES = 256 * 1024
FETCH_SECONDS = 5

# Cached, because loading the CA certificates takes longer than most requests.
get_tls_context = functools.cache(httpx.create_ssl_context)


class FetchError(Exception):
    """A document could not be fetched or is unusable. The message names the URL and the reason."""


class InvalidResponse(Exception):
    """A response body is unacceptable. The message names the URL and never quotes the body."""


class ResponseTooLarge(InvalidResponse):
    """A response body exceeds `max_bytes`."""


class ResponseCompressed(InvalidResponse):
    """A response has a Content-Encoding. One compressed chunk could expand far beyond `max_bytes`."""


def iter_limited_bytes(response: httpx.Response, max_bytes: int) -> AsyncIterator[bytes]:
    """Iterate over the body of a streamed response to a request with `Accept-Encoding: identity`.

    The iterator reads the stream that `response` has now, so a response hook may then replace `response.stream`.
    The caller closes the response.

    Raises:
        ResponseCompressed: Immediately, if the body is compressed.
        ResponseTooLarge: During iteration, once the body exceeds `max_bytes`.
    """
    if response.headers.get("Content-Encoding", "identity") != "identity":
        raise ResponseCompressed(f"{response.url} sent a compressed body, not plain JSON")
    return _limit_chunks(cast(httpx.AsyncByteStream, response.stream), max_bytes, response.url)


async def _limit_chunks(stream: httpx.AsyncByteStream, max_bytes: int, url: httpx.URL) -> AsyncIterator[bytes]:
    byte_count = 0
    async for chunk in stream:
        byte_count += len(chunk)
        if byte_count > max_bytes:
            raise ResponseTooLarge(f"{url} sent more than {max_bytes} bytes")
        yield chunk


class _LimitedStream(httpx.AsyncByteStream):
    def __init__(self, response: httpx.Response, max_bytes: int) -> None:
        self._source = cast(httpx.AsyncByteStream, response.stream)
        self._chunks = iter_limited_bytes(response, max_bytes)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._chunks

    async def aclose(self) -> None:
        await self._source.aclose()


def limit_response_size(http_client: httpx.AsyncClient, max_bytes: int) -> None:
    """Make `http_client` read every response through `iter_limited_bytes`."""

    async def wrap_stream(response: httpx.Response) -> None:
        response.stream = _LimitedStream(response, max_bytes)

    http_client.headers["Accept-Encoding"] = "identity"
    http_client.event_hooks["response"].append(wrap_stream)


def parse_json_object(
    body: bytes | bytearray, *, source: str, max_depth: int = json_limits.MAX_DEPTH
) -> dict[str, Any]:
    """Parse the `body` that `source` sent. Raise InvalidResponse unless it is a JSON object within the limits."""
    try:
        document = json_limits.parse_json(body, depth=max_depth, name=f"the body from {source}")
    except json_limits.JsonLimitExceeded as error:
        raise InvalidResponse(str(error)) from None
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise InvalidResponse(f"{source} did not send a JSON object")
    return document


async def read_json_object(response: httpx.Response, max_bytes: int = MAX_DOCUMENT_BYTES) -> dict[str, Any]:
    """Read a streamed response. Raise InvalidResponse unless it is an uncompressed JSON object within the limits."""
    body = bytearray()
    async for chunk in iter_limited_bytes(response, max_bytes):
        body += chunk
    return parse_json_object(body, source=str(response.url))


async def fetch_json(http_client: httpx.AsyncClient, url: str) -> dict[str, Any]:
    """GET the JSON object at `url` within FETCH_SECONDS, without following redirects. Raise FetchError on failure."""
    try:
        async with (
            reserve_stream_slot(http_client),
            asyncio.timeout(FETCH_SECONDS),
            http_client.stream("GET", url, headers={"Accept-Encoding": "identity"}, follow_redirects=False) as response,
        ):
            if response.status_code != 200:
                raise FetchError(f"{url} answered {response.status_code}, not 200 with plain JSON")
            return await read_json_object(response)
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, UnicodeError) as error:
        raise FetchError(f"{url} did not answer ({str(error) or type(error).__name__})") from None
    except InvalidResponse as error:
        raise FetchError(str(error)) from None
