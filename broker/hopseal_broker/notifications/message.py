"""The input and the results of a notification channel."""

from dataclasses import dataclass
from enum import Enum, auto


@dataclass(frozen=True, slots=True)
class Message:
    """A notification. Third parties and lock screens see it, so it contains no agent-supplied text."""

    agent_name: str  # The requesting agent's display name, from the config.
    url: str
    expires_at: int
    approval_count: int = 1

    @property
    def title(self) -> str:
        if self.approval_count > 1:
            return f"{self.agent_name} asks for {self.approval_count} approvals"
        return f"{self.agent_name} asks for your approval"


class Outcome(Enum):
    SENT = auto()
    GONE = auto()  # The destination no longer exists.


class DeliveryFailed(Exception):
    """A retryable failure. `description` is logged, so it must not contain a URL or a key."""

    def __init__(self, description: str, *, retry_after: float = 0) -> None:
        super().__init__(description)
        self.retry_after = retry_after


class PushRejected(DeliveryFailed):
    """The same request would be rejected again, so it is not retried."""
