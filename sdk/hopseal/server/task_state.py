"""The receipts and tokens of one task, across all its executions."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from hopseal.client.token_source import TokenSource
from hopseal.wire.tokens import Receipt


@dataclass
class TaskAuthorizationState:
    """A plain request has one too, with no `task_id`."""

    task_id: str = ""
    receipts: dict[str, Receipt] = field(default_factory=dict)  # By ID, including its callees'.
    redeemed: dict[str, Receipt] = field(default_factory=dict)  # By match key.
    # The hops of each delegated task that waits for input, by callee URL and task ID.
    # Revoking them, or a lease above them, would cancel that task.
    awaiting_input: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    sources: list[TokenSource] = field(default_factory=list)  # Of earlier executions, whose leases are in use.
    inherited_tokens: list[str] = field(default_factory=list)  # From other processes; revoked when the task ends.

    def add_receipts(self, receipts: Iterable[Receipt]) -> None:
        self.receipts |= {receipt.id: receipt for receipt in receipts}
