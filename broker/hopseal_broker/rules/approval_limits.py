"""Limits on approval requests, which protect a user from approval fatigue."""

from dataclasses import dataclass

from hopseal_broker.errors import AccessDenied, SlowDown
from hopseal_broker.rules.policy import Policy


@dataclass(frozen=True, slots=True)
class RequestHistory:
    was_denied: bool  # A request with the same fingerprint, in this chain, by any agent.
    # Both counts are for one path, so that a hostile agent exhausts only the paths that include it.
    pending_count: int  # In this chain.
    hourly_request_count: int  # To this user, except those that they approved.
    # If a count is at its limit: the seconds until it falls below it, at the latest.
    pending_retry_after: int = 0
    hourly_retry_after: int = 0


def check_approval_limits(policy: Policy, history: RequestHistory) -> None:
    if history.was_denied:
        description = "The user denied this before, so it cannot be requested again in this chain."
        raise AccessDenied(description, approval_state="denied")
    retry_after = max(history.pending_retry_after, history.hourly_retry_after, 1)
    if history.pending_count >= policy.max_pending:
        description = (
            f"This path has {history.pending_count} approvals pending in this chain. Wait for one, or cancel one."
        )
        raise SlowDown(description, retry_after=retry_after, reason="too_many_pending")
    if history.hourly_request_count >= policy.max_asks_per_hour:
        description = (
            f"This path has asked this user {history.hourly_request_count} times in the last hour without approval."
        )
        raise SlowDown(description, retry_after=retry_after, reason="too_many_asks")
