"""ASGI middleware that accepts only requests with a valid hop and DPoP proof."""

import json
import logging
import re
from collections.abc import Iterable
from urllib.parse import quote, unquote, urlsplit

from hopseal.client.agent import Agent
from hopseal.client.token_source import TokenSource
from hopseal.errors import AlreadyRedeemed, BrokerError, BrokerUnavailable, MissingScope, NotApproved
from hopseal.http import trace_context
from hopseal.server.asgi import App, Message, Receive, Scope, Send, build_json_response, get_header_values
from hopseal.server.call_scope import CallScope
from hopseal.server.caller import use_call_scope
from hopseal.server.file_state_store import FileStateStore
from hopseal.server.response_signing import ResponseSigner
from hopseal.server.state_file import StateFile
from hopseal.server.state_store import Owner, StateStore, StateUnavailable
from hopseal.server.streaming import run_until_revoked
from hopseal.server.task_state import TaskAuthorizationState
from hopseal.server.verifier import RequestRejected, Verifier
from hopseal.wire import jose, urls
from hopseal.wire.constants import CONSENT_EXTENSION
from hopseal.wire.scopes import format_scope

log = logging.getLogger(__name__)

_HANDLED_ERRORS = (
    RequestRejected,
    MissingScope,
    NotApproved,
    AlreadyRedeemed,
    BrokerError,
    BrokerUnavailable,
    StateUnavailable,
)


class Middleware:
    """ASGI middleware that authenticates each HTTP request by its hop and DPoP proof.

    In `app`, `hopseal.caller()` returns the verified caller, and the request has no `Authorization` or `DPoP` header.
    A `MissingScope`, `NotApproved` or `AlreadyRedeemed` from `app` becomes an OAuth error response, and a streaming
    response is terminated when its hop is revoked. The middleware serves the protected resource metadata (RFC 9728),
    and rejects WebSocket connections to any path outside `public`.

    Args:
        app: The ASGI application to protect.
        agent: This service's identity. Its `url` is the audience that a hop must have.
        scopes: The scopes that every request must have.
        public: The paths that need no authentication. Each must match exactly.
        memory: The store that records used proofs. The default is the agent's state file, which the workers on one
            host share. For several hosts, pass a `DatabaseStateStore`.
        sign_responses: Whether to sign a JSON response if the caller requests it. This lets a caller verify the tasks
            of an A2A agent that does not use `hopseal.a2a.Executor`.

    Raises:
        ValueError: `agent` has no `url`.
        HopsealError: The state file cannot be created or opened.
    """

    def __init__(
        self,
        app: App,
        agent: Agent,
        *,
        scopes: Iterable[str] = (),
        public: Iterable[str] = (),
        memory: StateStore | None = None,
        sign_responses: bool = True,
    ) -> None:
        self._app = ResponseSigner(app) if sign_responses else app
        self._url = require_agent_url(agent)
        self._verifier = Verifier(agent, memory or FileStateStore(StateFile(agent)))
        self._scopes = format_scope(scopes).split()
        self._public_paths = frozenset([public] if isinstance(public, str) else public)
        self._origin = urls.get_origin(self._url)
        self._base_path = urlsplit(self._url).path.rstrip("/")
        self._metadata_url = urls.build_well_known_url(self._url, "oauth-protected-resource")
        self._metadata_path = unquote(urlsplit(self._metadata_url).path)
        self._metadata: dict[str, object] = {  # RFC 9728 §2
            "resource": self._url,
            "authorization_servers": [agent.issuer],
            "bearer_methods_supported": ["header"],
            "dpop_bound_access_tokens_required": True,
            "dpop_signing_alg_values_supported": jose.ALGORITHMS,
        }
        if self._scopes:
            self._metadata["scopes_supported"] = self._scopes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "GET" and scope["path"] == self._metadata_path:
            for message in build_json_response(200, self._metadata, {}):
                await send(message)
        elif scope["type"] == "http":
            await self._handle_http_request(scope, receive, send)
        elif scope["type"] == "lifespan" or scope.get("path") in self._public_paths:
            await self._app(scope, receive, send)
        else:
            await send({"type": "websocket.close", "code": 1008})

    async def _handle_http_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        extra_headers = _build_extension_headers(scope)
        trace_context.join_trace(get_header_values(scope, b"traceparent"), get_header_values(scope, b"tracestate"))
        has_response_started = False
        deferred_messages: list[Message] = []

        async def send_or_defer(message: Message) -> None:
            nonlocal has_response_started
            # Starlette sends a 500 before it re-raises an exception, which may have its own error response below.
            if deferred_messages or message.get("status") == 500:
                deferred_messages.append(message)
                return
            if message["type"] == "http.response.start":
                has_response_started = True
                message = {**message, "headers": [*message.get("headers", ()), *extra_headers]}
            await send(message)

        try:
            await self._verify_and_call_app(scope, receive, send_or_defer)
        except _HANDLED_ERRORS as error:
            # A BrokerError with no `reason` is caused by this service's configuration, such as a missing edge.
            if has_response_started or (isinstance(error, BrokerError) and "reason" not in error.answer):
                raise
            log_rejection(error, getattr(error, "chain_id", None) or scope.get("hopseal.chain_id"))
            deferred_messages = _build_error_response(error, self._metadata_url)
        finally:
            for message in deferred_messages:
                await send(message)

    async def _verify_and_call_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in self._public_paths:
            with use_call_scope(None):
                return await self._app(scope, receive, send)
        token_source = await self._verifier.verify(
            scope["method"],
            self._build_public_url(scope),
            get_header_values(scope, b"authorization"),
            get_header_values(scope, b"dpop"),
        )
        scope["hopseal.chain_id"] = token_source.chain_id
        # Without the token, the app can neither log it nor forward it.
        headers = [pair for pair in scope["headers"] if pair[0].lower() not in (b"authorization", b"dpop")]
        call_scope = CallScope(token_source, TaskAuthorizationState())
        try:
            if missing_scopes := call_scope.find_missing_scopes(self._scopes):
                raise MissingScope(missing_scopes)
            with use_call_scope(call_scope):
                scope = {**scope, "headers": headers, "user": _build_owner(token_source), "auth": token_source}
                await run_until_revoked(token_source, self._app, scope, receive, send)
        finally:
            await call_scope.close()

    def _build_public_url(self, scope: Scope) -> str:
        """Rebuild the request URL from the agent's configured URL. A proxy may have stripped the agent's base path."""
        path: str = (scope.get("raw_path") or quote(scope["path"]).encode()).decode("latin-1")
        has_dot_segment = not {".", ".."}.isdisjoint(scope["path"].split("/"))
        if not path.startswith("/") or "#" in path or has_dot_segment:
            raise RequestRejected(400, "invalid_request", "The path must be absolute, with no dot segment or fragment.")
        if f"{path}/".startswith(f"{self._base_path}/"):
            return self._origin + path
        if path == "/":
            return self._url
        return self._origin + self._base_path + path


def log_rejection(error: Exception, chain_id: str | None) -> None:
    trace_id = trace_context.get_trace_id()
    log.warning("Rejected a request in chain %s, trace %s: %a", chain_id, trace_id, str(error)[:400])


def require_agent_url(agent: Agent) -> str:
    if agent.url is None:
        raise ValueError("An agent that receives requests needs its URL. Set HOPSEAL_AGENT_URL, or pass url= to Agent.")
    return agent.url


def _build_extension_headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    """Return the response header that confirms the consent extension, if the request named it."""
    requested_uris = {uri.strip() for value in get_header_values(scope, b"a2a-extensions") for uri in value.split(",")}
    if CONSENT_EXTENSION in requested_uris:
        return [(b"a2a-extensions", CONSENT_EXTENSION.encode())]
    return []


def _build_owner(token_source: TokenSource) -> Owner:
    calling_agent = token_source.hop.actors[-1]
    identity = json.dumps([token_source.agent.issuer, token_source.hop.principal, calling_agent])
    # A digest, because a principal may be longer than a task store's owner column.
    return Owner(jose.compute_digest(identity), calling_agent)


def _build_error_response(error: Exception, metadata_url: str) -> list[Message]:
    headers = {"cache-control": "no-store"}
    description = str(error)
    challenge: dict[str, str] | None = None
    match error:
        case RequestRejected():
            status, code = error.status, error.code or "unauthorized"
            challenge = {"error": code, "error_description": description} if error.code else {}
            if error.nonce:
                headers["dpop-nonce"] = error.nonce
        case MissingScope():
            status, code = 403, "insufficient_scope"
            challenge = {"error": code, "error_description": description, "scope": " ".join(error.scopes)}
        case NotApproved():
            status, code = 403, "access_denied"
        case AlreadyRedeemed():
            status, code = 409, "already_redeemed"
        case BrokerError(answer={"reason": "revoked" | "not_renewable"}):
            status, code = 401, "invalid_token"
            challenge = {"error": code}
        case BrokerError():
            status, code = 409, error.answer["reason"]
        case StateUnavailable():
            status, code = 503, "temporarily_unavailable"
            description = "This agent cannot write its state."
            headers["retry-after"] = "1"
        case _:
            status, code = 503, "temporarily_unavailable"
            description = "This agent cannot reach its broker."
            headers["retry-after"] = "1"
    if challenge is not None:
        challenge |= {"algs": " ".join(jose.ALGORITHMS), "resource_metadata": metadata_url}
        headers["www-authenticate"] = _format_challenge(challenge)
    return build_json_response(status, {"error": code, "error_description": description}, headers)


def _format_challenge(parameters: dict[str, str]) -> str:
    # RFC 6750 §3 allows only these characters in a value.
    values = {name: re.sub(r"[^ !#-\[\]-~]", "?", value)[:300] for name, value in parameters.items()}
    return "DPoP " + ", ".join(f'{name}="{value}"' for name, value in values.items())
