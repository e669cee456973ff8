"""Reads a request body with a size limit."""

from starlette.requests import Request

from hopseal_broker.errors import InvalidRequest


async def read_body(request: Request, *, limit: int) -> bytes:
    """Returns the body. Raises InvalidRequest with status 413 if it exceeds `limit` bytes."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise InvalidRequest(f"The body is larger than {limit} bytes.", status=413)
    return bytes(body)
