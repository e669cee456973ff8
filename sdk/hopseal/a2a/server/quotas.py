"""Limits on what one owner, and one calling agent, may make an agent store."""

from collections import Counter
from dataclasses import dataclass, fields

from a2a.utils.errors import UnsupportedOperationError

from hopseal.server.state_store import Owner, StateStore


@dataclass(frozen=True, slots=True, kw_only=True)
class Quotas:
    """Limits for `serve`. An owner is (principal, calling agent); an agent's quota covers all its principals.

    Attributes:
        open_tasks_per_owner: The most non-terminal tasks of one owner.
        open_tasks_per_agent: The most non-terminal tasks of one calling agent.
        stored_bytes_per_owner: The most bytes of one owner in the state file.
        stored_bytes_per_agent: The most bytes of one calling agent in the state file.

    Raises:
        ValueError: A value is not a positive integer.
    """

    open_tasks_per_owner: int = 1000
    open_tasks_per_agent: int = 10_000
    stored_bytes_per_owner: int = 512 * 1024**2
    stored_bytes_per_agent: int = 8 * 1024**3

    def __post_init__(self) -> None:
        for field in fields(self):
            if not isinstance(value := getattr(self, field.name), int) or value < 1:
                raise ValueError(f"{field.name} must be a positive integer, not {value!r}")


type _Amounts = Counter[tuple[str, Owner | str]]  # By resource, and by owner or calling agent.


class Reservation:
    """What this worker has accepted, and the state store does not count yet. Releasing it twice changes nothing."""

    def __init__(self, totals: _Amounts, owner: Owner, new_bytes: int, new_tasks: int) -> None:
        self._totals, self._accounts = totals, (owner, owner.calling_agent)
        self._amounts = {"stored_bytes": new_bytes, "open_tasks": new_tasks}
        for resource, amount in self._amounts.items():
            self._add_to_totals(resource, amount)

    def release_tasks(self) -> None:
        self._add_to_totals("open_tasks", -self._amounts.pop("open_tasks", 0))

    def release(self) -> None:
        while self._amounts:
            resource, amount = self._amounts.popitem()
            self._add_to_totals(resource, -amount)

    def _add_to_totals(self, resource: str, amount: int) -> None:
        for account in self._accounts:
            self._totals[resource, account] += amount
            if not self._totals[resource, account]:
                del self._totals[resource, account]


class QuotaEnforcer:
    def __init__(self, quotas: Quotas, state_store: StateStore) -> None:
        self._quotas = quotas
        self._state_store = state_store
        self._reserved: _Amounts = Counter()

    async def reserve_capacity(self, owner: Owner, *, new_bytes: int, new_tasks: int) -> Reservation:
        """Raise UnsupportedOperationError if a quota would be exceeded."""
        reservation = Reservation(self._reserved, owner, new_bytes, new_tasks)
        try:
            if name := await self.find_exceeded_quota(owner, has_new_task=bool(new_tasks)):
                hint = "Finish or cancel a task" if name.startswith("open") else "Finished tasks count until deleted"
                limit = getattr(self._quotas, name)
                raise UnsupportedOperationError(f"This request would exceed the quota {name} of {limit}. {hint}.")
        except BaseException:
            reservation.release()
            raise
        return reservation

    async def find_exceeded_quota(self, owner: Owner, *, has_new_task: bool = False) -> str | None:
        resources = ("stored_bytes", "open_tasks") if has_new_task else ("stored_bytes",)
        # Read before the usage: what is stored in between is then counted twice, and never missed.
        reserved = {
            resource: (self._reserved[resource, owner], self._reserved[resource, owner.calling_agent])
            for resource in resources
        }
        usages = await self._state_store.get_usage(owner)
        for resource, amounts in reserved.items():
            for scope, usage, amount in zip(("owner", "agent"), usages, amounts, strict=True):
                name = f"{resource}_per_{scope}"
                if getattr(usage, resource) + amount > getattr(self._quotas, name):
                    return name
        return None
