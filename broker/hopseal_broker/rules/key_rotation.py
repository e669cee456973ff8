"""The signing key schedule. `start_times` holds each key's `signs_from`, oldest first."""

from collections.abc import Sequence
from typing import Literal

from hopseal_broker.rules.policy import MAX_CHAIN_SECONDS

LEAD_SECONDS = 3600  # A key is published this long before it signs, so that every cache has it by then.

KeyState = Literal["next", "signing", "verifying", "retired"]


def is_rotation_due(start_times: Sequence[float], *, days: int, now: float) -> bool:
    return now + LEAD_SECONDS >= start_times[-1] + days * 86400


def compute_key_states(start_times: Sequence[float], *, now: float) -> list[KeyState]:
    """Returns each key's state. A replaced key verifies tokens for `MAX_CHAIN_SECONDS`, and then only receipts."""
    # With default=0, the oldest key signs even if this host's clock is behind that of the host that generated it.
    signing_index = max((index for index, start_time in enumerate(start_times) if start_time <= now), default=0)
    earlier_states: list[KeyState] = [
        "verifying" if now < replaced_at + MAX_CHAIN_SECONDS else "retired"
        for replaced_at in start_times[1 : signing_index + 1]
    ]
    later_states: list[KeyState] = ["next" for _ in start_times[signing_index + 1 :]]
    return [*earlier_states, "signing", *later_states]
