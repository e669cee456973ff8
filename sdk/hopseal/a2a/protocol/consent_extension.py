"""The consent extension: encodes notices, failure reasons and receipts in a task's status message."""

import uuid
from collections.abc import Collection, Sequence
from typing import Any

from a2a.types import AgentCard, Message, Part, Role, TaskState, TaskStatus
from a2a.utils.constants import INTERRUPTED_TASK_STATES
from google.protobuf.json_format import MessageToDict

from hopseal.wire.constants import AUTH_REQUIRED, CONSENT_EXTENSION, USER_CONSENT_REQUIRED
from hopseal.wire.tokens import Notice, Receipt

MAX_TOKENS = 100  # Each token costs a signature check, and the callee chooses how many to send.


def build_paused_status(notices: Sequence[Notice]) -> TaskStatus:
    """The text is built only from the verified `notices`, so that a downstream agent cannot insert its own link."""
    needs_consent = any(notice.state == USER_CONSENT_REQUIRED for notice in notices)
    state = USER_CONSENT_REQUIRED if needs_consent else AUTH_REQUIRED
    status = TaskStatus(state=TaskState.TASK_STATE_AUTH_REQUIRED)
    text = "\n".join(f"{notice.asker} is waiting for your approval: {notice.url}" for notice in notices)
    return set_extension_data(append_text(status, text), state=state, notices=[notice.jwt for notice in notices])


def attach_receipts(status: TaskStatus, receipts: Collection[Receipt]) -> TaskStatus:
    if not receipts:
        return status
    if status.state != TaskState.TASK_STATE_COMPLETED:
        approval_ids = ", ".join(receipt.id for receipt in receipts)
        append_text(status, f"Redeemed before the task ended: approval {approval_ids}.")
    return set_extension_data(status, receipts=[receipt.jwt for receipt in receipts])


def append_text(status: TaskStatus, text: str) -> TaskStatus:
    _ensure_message(status).parts.append(Part(text=text))
    return status


def set_extension_data(status: TaskStatus, **fields: Any) -> TaskStatus:
    if not status.message.parts:  # A2A requires at least one part.
        append_text(status, "Done.")
    status.message.metadata.update({CONSENT_EXTENSION: {**read_extension_data(status), **fields}})
    if CONSENT_EXTENSION not in status.message.extensions:
        status.message.extensions.append(CONSENT_EXTENSION)
    return status


def strip_extension_data(status: TaskStatus) -> TaskStatus:
    """Return a copy without the extension's data, which an executor may have copied, unverified, from a callee."""
    stripped = TaskStatus()
    stripped.CopyFrom(status)
    if CONSENT_EXTENSION in stripped.message.metadata.fields:
        del stripped.message.metadata.fields[CONSENT_EXTENSION]
    return stripped


def read_extension_data(status: TaskStatus) -> dict[str, Any]:
    fields = status.message.metadata.fields
    return MessageToDict(fields[CONSENT_EXTENSION].struct_value) if CONSENT_EXTENSION in fields else {}


def list_unverified_tokens(status: TaskStatus, name: str) -> list[str]:
    """Return at most MAX_TOKENS unverified JWTs from the extension's field `name`."""
    items = read_extension_data(status).get(name)
    if not isinstance(items, list):
        return []
    return [item for item in items[:MAX_TOKENS] if isinstance(item, str)]


def needs_input(status: TaskStatus) -> bool:
    """Whether the task waits for its caller's next message, as opposed to an approval."""
    return status.state in INTERRUPTED_TASK_STATES and "notices" not in read_extension_data(status)


def declares_resume(card: AgentCard) -> bool:
    """Whether the agent continues its tasks after a restart, and so also runs a repeated `messageId` only once."""
    for extension in card.capabilities.extensions:
        if extension.uri == CONSENT_EXTENSION and "resumes" in extension.params.fields:
            return extension.params.fields["resumes"].bool_value
    return False


def _ensure_message(status: TaskStatus) -> Message:
    if not status.HasField("message"):
        status.message.CopyFrom(Message(message_id=str(uuid.uuid4()), role=Role.ROLE_AGENT))
    return status.message
