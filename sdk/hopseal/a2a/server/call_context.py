"""Typed access to the token source and the guards' per-request state in a2a-sdk's ServerCallContext."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from a2a.server.context import ServerCallContext
from a2a.utils.errors import InvalidRequestError

from hopseal.a2a.server.message_deduplication import MessageDeduplicator
from hopseal.a2a.server.quotas import Reservation
from hopseal.client.token_source import TokenSource
from hopseal.server.state_store import Owner

_REQUEST_STATE_KEY = "hopseal"

Call = Callable[[], Awaitable[Any]]


@dataclass(slots=True)
class RequestState:
    is_validated: bool = False
    replacement_call: Call | None = None  # Handles the request in place of a2a-sdk.
    rollbacks: list[Call] = field(default_factory=list)  # Run if the request fails.
    deduplicator: MessageDeduplicator | None = None
    is_counted_as_stream: bool = False
    reservation: Reservation | None = None
    is_task_left_open: bool = False  # By an execution in another process, in this request's chain.


def get_request_state(context: ServerCallContext) -> RequestState:
    if _REQUEST_STATE_KEY not in context.state:
        context.state[_REQUEST_STATE_KEY] = RequestState()
    state: RequestState = context.state[_REQUEST_STATE_KEY]
    return state


def get_token_source(context: ServerCallContext) -> TokenSource:
    if not isinstance(token_source := context.state.get("auth"), TokenSource):
        raise InvalidRequestError("This request did not pass hopseal.Middleware, which must guard the route.")
    return token_source


def get_owner(context: ServerCallContext) -> Owner:
    return Owner(context.user.user_name, get_token_source(context).hop.actors[-1])
