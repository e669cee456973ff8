"""W3C Trace Context, propagated along the chain and to the broker."""

import re
import secrets
from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple

_TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-([0-9a-f]{2})")
_TRACESTATE = re.compile(r"[ -~]{1,512}")


class _Trace(NamedTuple):
    trace_id: str
    flags: str
    state: str


_current_trace: ContextVar[_Trace | None] = ContextVar("hopseal.trace", default=None)


def parse_traceparent(traceparents: Sequence[str]) -> tuple[str, str] | None:
    """Return the trace ID and flags, or None unless the request has exactly one valid `traceparent` header."""
    match = _TRACEPARENT.fullmatch(",".join(traceparents))
    return (match[1], match[2]) if match else None


def join_trace(traceparents: Sequence[str], tracestates: Sequence[str]) -> None:
    """Set the current trace from a request's headers. Start a new trace if `traceparents` is not valid."""
    parent = parse_traceparent(traceparents)
    if parent is None:
        _current_trace.set(_Trace(secrets.token_hex(16), flags="00", state=""))
        return
    trace_id, flags = parent
    state = ",".join(tracestates)
    _current_trace.set(_Trace(trace_id, flags, state if _TRACESTATE.fullmatch(state) else ""))


def get_trace_id() -> str | None:
    trace = _current_trace.get()
    return trace.trace_id if trace else None


def build_trace_headers() -> dict[str, str]:
    trace = _current_trace.get()
    if trace is None:
        return {}
    headers = {"traceparent": f"00-{trace.trace_id}-{secrets.token_hex(8)}-{trace.flags}"}
    if trace.state:
        headers["tracestate"] = trace.state
    return headers
