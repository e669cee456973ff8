"""The storage interface for an agent's guard state: used proofs, message IDs, context owners and open tasks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from hopseal.errors import HopsealError

NEVER_EXPIRES = 2.0**40
OPEN_TASK_KIND = "run"  # Persisted. Each entry of this kind counts as one open task.


class StateUnavailable(HopsealError):
    """The agent's state could not be opened, read or written."""


@dataclass(frozen=True, slots=True)
class Owner:
    """The request's `user`, in Starlette's shape. a2a-sdk stores tasks and push configs under `display_name`."""

    display_name: str
    calling_agent: str
    is_authenticated: bool = True


class Usage(NamedTuple):
    open_tasks: int = 0
    stored_bytes: int = 0


class StateStore(ABC):
    """A key-value store that an agent's workers share. Each entry has a `kind`, a `key` and an `expires_at`.

    An entry that is stored with an `owner` counts against the quotas. Every method raises StateUnavailable on failure.
    """

    max_context_id_length = 256
    # The store has no record of proofs from before `created_at`, so those must carry `nonce`.
    created_at = 0
    nonce = ""

    @abstractmethod
    async def claim(self, kind: str, key: str, value: str, expires_at: float, owner: Owner | None = None) -> bool:
        """Store `value` unless the key has an unexpired one. Of two concurrent claims, one returns True."""

    @abstractmethod
    async def put(self, kind: str, key: str, value: str, expires_at: float, owner: Owner | None = None) -> None:
        """Store `value`, replacing any other."""

    @abstractmethod
    async def get(self, kind: str, key: str) -> str | None:
        """Return the value, or None if it is missing or expired."""

    @abstractmethod
    async def list_entries(self, kind: str) -> dict[str, str]:
        """Return the unexpired values of one kind, by key."""

    @abstractmethod
    async def delete(self, kind: str, key: str) -> None:
        """Delete the entry, if there is one."""

    @abstractmethod
    async def get_usage(self, owner: Owner) -> tuple[Usage, Usage]:
        """Return the usage of `owner`, and the total of its calling agent."""

    @abstractmethod
    async def register_worker(self, worker_id: str) -> None:
        """Record that the worker is alive. A worker repeats this call at least once a second."""

    @abstractmethod
    async def unregister_worker(self, worker_id: str) -> None:
        """Record that the worker has shut down."""

    @abstractmethod
    async def list_workers(self) -> set[str]:
        """Return the IDs of the workers that are alive."""
