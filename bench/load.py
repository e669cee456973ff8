"""A load generator that sends pre-signed requests on raw sockets, so that it uses less CPU than the server."""

import asyncio
import contextlib
import json
import re
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode, urlsplit

from hopseal.wire import constants
from hopseal.wire.dpop import make_proof
from hopseal.wire.jose import PrivateKey

_CONTENT_LENGTH = re.compile(rb"content-length: *([0-9]+)", re.IGNORECASE)


def encode_post_request(url: str, headers: Mapping[str, str], body: str) -> bytes:
    parts = urlsplit(url)
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    head = f"POST {parts.path or '/'} HTTP/1.1\r\nHost: {parts.netloc}\r\n{lines}Content-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


@dataclass(frozen=True)
class Client:
    id: str
    key: PrivateKey
    issuer: str

    def build_request(self, form: Mapping[str, str], path: str = "/token", **headers: str) -> bytes:
        """Returns an encoded request with a new client assertion and a new DPoP proof."""
        now, url = int(time.time()), self.issuer + path
        claims = {"iss": self.id, "sub": self.id, "aud": self.issuer, "iat": now, "exp": now + 60}
        assertion = self.key.sign({**claims, "jti": secrets.token_urlsafe(16)}, kid=self.key.public.thumbprint)
        form = {
            **form,
            "client_id": self.id,
            "client_assertion_type": constants.JWT_ASSERTION,
            "client_assertion": assertion,
        }
        headers |= {"Content-Type": "application/x-www-form-urlencoded", "DPoP": make_proof(self.key, "POST", url)}
        return encode_post_request(url, headers, urlencode(form))

    def build_exchange_request(self, token: str, audience: str) -> bytes:
        subject = {"subject_token": token, "subject_token_type": constants.ACCESS_TOKEN}
        return self.build_request({"grant_type": constants.TOKEN_EXCHANGE, **subject, "audience": audience})


@dataclass
class LoadResult:
    seconds: float
    latencies: list[float]
    bodies: list[bytes]  # In the order of the requests.

    @property
    def json_bodies(self) -> list[dict[str, Any]]:
        return [json.loads(body) for body in self.bodies]


async def read_response(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    head = await reader.readuntil(b"\r\n\r\n")
    length = _CONTENT_LENGTH.search(head)
    return int(head[9:12]), await reader.readexactly(int(length[1]) if length else 0)


async def send_requests(port: int, requests: Sequence[bytes], *, connections: int = 32) -> LoadResult:
    """Sends `requests` in a closed loop on `connections` connections. Raises RuntimeError on any status but 200."""
    result = LoadResult(0, [], [b""] * len(requests))

    async def run_connection(
        reader: asyncio.StreamReader, writer: asyncio.StreamWriter, indexes: Iterator[int]
    ) -> None:
        with contextlib.closing(writer):
            for index in indexes:
                sent_at = time.perf_counter()
                writer.write(requests[index])
                status, result.bodies[index] = await read_response(reader)
                result.latencies.append(time.perf_counter() - sent_at)
                if status != 200:
                    raise RuntimeError(f"The server returned HTTP {status}: {result.bodies[index][:300]!r}")

    streams = [await asyncio.open_connection("127.0.0.1", port) for _ in range(connections)]
    indexes = iter(range(len(requests)))
    started_at = time.perf_counter()
    await asyncio.gather(*(run_connection(*stream, indexes) for stream in streams))
    result.seconds = time.perf_counter() - started_at
    return result
