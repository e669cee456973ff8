"""Distinguishes an input request (a question) that a follow-up message has answered from the callee's next one."""

import time

from a2a.types import Task, TaskStatus

# A callee can repeat a status exactly, or ignore the follow-up. Both look like a callee that is still working.
STALE_STATUS_TIMEOUT_SECONDS = 30


class AnsweredQuestion:
    """The status that a follow-up message answered. A2A lets the callee report it until its executor replaces it."""

    def __init__(self, status: TaskStatus) -> None:
        self._status = status
        self._deadline = time.monotonic() + STALE_STATUS_TIMEOUT_SECONDS

    @property
    def remaining_seconds(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def is_stale(self, status: TaskStatus) -> bool:
        """Whether `status` is a copy of the answered one. Always false after the timeout."""
        # a2a-sdk moves the status message to the history when it stores the follow-up, and changes no other field.
        has_new_message = status.HasField("message") and status.message != self._status.message
        is_same_update = (status.state, status.timestamp) == (self._status.state, self._status.timestamp)
        return is_same_update and not has_new_message and self.remaining_seconds > 0


def is_duplicate_answer(message_id: str, before: Task, after: Task) -> bool:
    """Whether the callee deduplicated the message, in which case its task will not change."""
    return before.history == after.history and any(message.message_id == message_id for message in before.history)
