"""Signs responses on request, for an agent whose executor does not sign its artifacts."""

import re
from contextvars import ContextVar

from hopseal.client.token_source import TokenSource
from hopseal.server.asgi import App, Message, Receive, Scope, Send, get_header_values
from hopseal.wire.response_signatures import REQUEST_HEADER, SIGNATURE_HEADER, sign_response

MAX_BODY_BYTES = 64 * 1024 * 1024  # The A2A client's limit on a response.

_JSON_MEDIA_TYPE = re.compile(rb"application/(a2a\+)?json\s*(;|$)", re.IGNORECASE)

_active_signer: ContextVar[ResponseSigner | None] = ContextVar("hopseal.response_signer", default=None)


class ResponseSigner:
    """ASGI middleware that runs inside `hopseal.Middleware`, and signs only for a verified hop."""

    def __init__(self, app: App) -> None:
        self.is_enabled = True
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token_source = scope.get("auth")
        if (
            self.is_enabled
            and isinstance(token_source, TokenSource)
            and get_header_values(scope, REQUEST_HEADER.lower().encode())
        ):
            send = _wrap_send(send, token_source)
        token = _active_signer.set(self)
        try:
            await self._app(scope, receive, send)
        finally:
            _active_signer.reset(token)


def disable_response_signing() -> None:
    """For an app that signs its artifacts: a task whose signature was removed in its store must not verify."""
    if signer := _active_signer.get():
        signer.is_enabled = False


def _wrap_send(send: Send, token_source: TokenSource) -> Send:
    start_message: Message | None = None
    body = bytearray()

    async def send_signed(message: Message) -> None:
        nonlocal start_message
        if message["type"] == "http.response.start" and _is_signable(message):
            start_message = message
        elif start_message is None:
            await send(message)
        elif message["type"] != "http.response.body":  # An ASGI extension sends the body, which is not visible here.
            await send(start_message)
            start_message = None
            await send(message)
        else:
            body.extend(message.get("body", b""))
            if not message.get("more_body"):
                content = bytes(body)
                signature = sign_response(token_source.agent.key, content, token_source.hop.id)
                headers = [*start_message["headers"], (SIGNATURE_HEADER.lower().encode(), signature.encode())]
                await send({**start_message, "headers": headers})
                start_message = None
                await send({**message, "body": content})

    return send_signed


def _is_signable(start_message: Message) -> bool:
    """The body is buffered until it is signed, so it must be JSON of a declared, bounded length."""
    headers = {name.lower(): value for name, value in start_message.get("headers", ())}
    length = headers.get(b"content-length", b"")
    is_bounded = length.isdigit() and int(length) <= MAX_BODY_BYTES
    return (
        start_message["status"] == 200
        and is_bounded
        and bool(_JSON_MEDIA_TYPE.match(headers.get(b"content-type", b"")))
    )
