"""The statuses with which the SDK ends a task. They contain fixed text only, because other text may hold a secret."""

import logging

from a2a.types import TaskState, TaskStatus

from hopseal.a2a.protocol.consent_extension import append_text, set_extension_data
from hopseal.errors import AlreadyRedeemed, MissingScope, NotApproved

log = logging.getLogger(__name__)


def build_cancelled_status() -> TaskStatus:
    return TaskStatus(state=TaskState.TASK_STATE_CANCELED)


def build_revoked_status() -> TaskStatus:
    return set_extension_data(append_text(build_cancelled_status(), "The task's hop was revoked."), reason="cancelled")


def build_interrupted_status() -> TaskStatus:
    return _build_failed_status("The agent was stopped.")


def build_expired_status() -> TaskStatus:
    return _build_failed_status("The agent was stopped, and the task's authority expired before it restarted.")


def build_crash_loop_status(resume_count: int) -> TaskStatus:
    return _build_failed_status(f"The agent was stopped, and again each of the {resume_count} times that it resumed.")


def build_timeout_status() -> TaskStatus:
    return _build_failed_status("The task waited too long for an answer.")


def mark_unconfirmed(status: TaskStatus) -> TaskStatus:
    """State that the revocations are unconfirmed. CANCELED becomes FAILED, as it implies no further payment."""
    if status.state == TaskState.TASK_STATE_CANCELED:
        status = TaskStatus(state=TaskState.TASK_STATE_FAILED)
    return append_text(
        status,
        "The task has stopped, but the broker could not be told to revoke its hops, so the outcome is unknown: "
        "the agents that it called may have paid, or may still be running.",
    )


def build_error_status(error: Exception, chain_id: str) -> TaskStatus:
    """Return the status for the first error that the SDK recognises. Every other error in a group is logged."""
    leaf_errors = _flatten_exceptions(error)
    known_statuses = [status for leaf in leaf_errors if (status := _build_known_error_status(leaf))]
    if len(known_statuses) == len(leaf_errors):
        return known_statuses[0]
    description = log_failure(error, chain_id)
    return append_text(known_statuses[0], description) if known_statuses else _build_failed_status(description)


def _flatten_exceptions(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for child in error.exceptions for leaf in _flatten_exceptions(child)]
    return [error]


def _build_known_error_status(error: BaseException) -> TaskStatus | None:
    match error:
        case NotApproved():
            return set_extension_data(_build_failed_status(NotApproved.REASONS[error.reason]), reason=error.reason)
        case MissingScope():
            return append_text(TaskStatus(state=TaskState.TASK_STATE_REJECTED), str(error))
        case AlreadyRedeemed():
            return _build_failed_status(str(error))
    return None


def log_failure(error: Exception, chain_id: str) -> str:
    log.error("The agent failed in chain %s", chain_id, exc_info=error)
    return f"The agent failed. Its log has the cause, under chain {chain_id}."


def _build_failed_status(text: str) -> TaskStatus:
    return append_text(TaskStatus(state=TaskState.TASK_STATE_FAILED), text)
