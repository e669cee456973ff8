"""Builds the message that a delegation sends, and the headers that request its extensions."""

import contextlib
import copy
import json
import re
import uuid
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from a2a.server.agent_execution import RequestContext
from a2a.types import Message, Part, Role
from google.protobuf.json_format import MessageToDict

from hopseal.wire import jose
from hopseal.wire.constants import CONSENT_EXTENSION

# Visible ASCII except the comma, which separates the header's values. A forwarded message can hold any text.
_EXTENSION_URI = re.compile(r"[!-+\--~]+")

_request_context: ContextVar[RequestContext | None] = ContextVar("hopseal.request_context", default=None)


@contextlib.contextmanager
def track_inbound_messages(context: RequestContext) -> Iterator[None]:
    """Inside this block, a message of `context` or of its task's history is recognized when it is forwarded."""
    token = _request_context.set(context)
    try:
        yield
    finally:
        _request_context.reset(token)


def build_outgoing_message(message: str | Message, task_id: str) -> Message:
    """Return a copy of `message` for the callee's task `task_id`, which is empty for a new task."""
    if not isinstance(message, str | Message):
        raise TypeError(f"message must be text or an a2a Message, not {type(message).__name__}.")
    outgoing = Message(parts=[Part(text=message)]) if isinstance(message, str) else copy.deepcopy(message)
    inbound_message = _find_inbound_message(outgoing, task_id)
    if inbound_message:
        # The inbound message's references and context belong to this agent, and do not exist at the callee.
        outgoing.reference_task_ids[:] = [
            reference
            for reference in outgoing.reference_task_ids
            if reference not in inbound_message.reference_task_ids
        ]
        outgoing.ClearField("context_id")
        # The upstream caller chose this ID, so it must not act as this agent's idempotency key.
        if outgoing.message_id == inbound_message.message_id:
            outgoing.ClearField("message_id")
    elif outgoing.task_id not in ("", task_id):
        outgoing.ClearField("context_id")
    outgoing.task_id = task_id
    outgoing.role = Role.ROLE_USER
    outgoing.message_id = outgoing.message_id or str(uuid.uuid4())
    return outgoing


def compute_content_digest(identity: object, message: Message | None) -> str:
    """Return a digest of `identity` and `message`, without the IDs that an executor may generate on each run."""
    content = MessageToDict(message) if message else {}
    for name in ("messageId", "contextId"):
        content.pop(name, None)
    return jose.compute_digest(json.dumps([identity, content], sort_keys=True))


def build_extension_headers(uris: Iterable[str]) -> dict[str, str]:
    valid_uris = filter(_EXTENSION_URI.fullmatch, uris)
    value = ",".join(dict.fromkeys([CONSENT_EXTENSION, *valid_uris]))
    return {"A2A-Extensions": value, "X-A2A-Extensions": value}  # The second is the name in A2A 0.3.


def _find_inbound_message(message: Message, callee_task_id: str) -> Message | None:
    """Return the inbound message that `message` is a copy of. a2a-sdk sets `task_id` on each inbound message."""
    if not message.task_id:
        return None
    context = _request_context.get()
    if context is None:
        # Without the Executor wrapper, the ID of another task is the only evidence.
        return copy.deepcopy(message) if message.task_id != callee_task_id else None
    history = context.current_task.history if context.current_task else ()
    for inbound_message in (context.message, *history):
        if inbound_message and inbound_message.message_id == message.message_id:
            return inbound_message
    return context.message if message.task_id == context.task_id else None
