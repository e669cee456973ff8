"""Attributes of the current request, for its log lines and audit entries."""

from contextvars import ContextVar
from dataclasses import dataclass

from starlette.types import Scope

from hopseal.http import trace_context
from hopseal.wire.jose import Claims


@dataclass(slots=True)
class RequestContext:
    scope: Scope | None = None
    agent: str | None = None  # Set only after client authentication.
    principal: str | None = None
    chain_id: str | None = None
    is_long_poll: bool = False  # True for long polls and streams, which the latency histogram excludes.

    @property
    def address(self) -> str | None:
        client = self.scope.get("client") if self.scope else None
        return client[0][:64] if client else None

    @property
    def trace_id(self) -> str | None:
        headers = self.scope["headers"] if self.scope else ()
        traceparent = trace_context.parse_traceparent(
            [value.decode("latin-1") for name, value in headers if name == b"traceparent"]
        )
        return traceparent[0] if traceparent else None


_current_context: ContextVar[RequestContext | None] = ContextVar("hopseal.request_context", default=None)


def start_request_context(scope: Scope) -> RequestContext:
    context = RequestContext(scope)
    _current_context.set(context)
    return context


def get_request_context() -> RequestContext:
    """Returns the current context, or an empty one outside a request."""
    return _current_context.get() or RequestContext()


def set_log_context(chain_id: str | None, principal: str | None) -> None:
    context = get_request_context()
    context.chain_id = chain_id
    context.principal = principal


def set_log_context_from_claims(claims: Claims) -> None:
    """Attributes the request to the chain and principal in `claims`, whose signature must have been verified."""
    set_log_context(claims.get("txn"), claims.get("sub"))
