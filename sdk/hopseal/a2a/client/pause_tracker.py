"""Decides when a caller stops following a paused task, and waits on the approval feed instead."""

import math
import time

from hopseal.a2a.client.remote_task import RemoteTask
from hopseal.client.agent import Agent
from hopseal.client.approval_feed import WakeReason

# How long the task is followed: after its pause begins, after an approval is no longer pending, and after another
# approval appears in the chain, whose notice may still be on its way to the callee.
INITIAL_FOLLOW_SECONDS = 30
DECIDED_FOLLOW_SECONDS = 60
NEW_APPROVAL_FOLLOW_SECONDS = 2
# Each check uses a new hop, which must be revoked when the task ends, so the interval grows with the pause.
MIN_CHECK_INTERVAL_SECONDS = 400
MAX_CHECK_INTERVAL_SECONDS = 6 * 3600


class PauseTracker:
    """Tracks the pauses of `task`. A pause lasts while the task has the same verified notices."""

    def __init__(self, agent: Agent, task: RemoteTask) -> None:
        self._agent = agent
        self._task = task
        self._approval_ids: frozenset[str] = frozenset()
        self._seen_ids: set[str] = set()
        self._paused_at = 0.0
        self._follow_until = math.inf  # On the monotonic clock.
        self._has_slot = False

    def compute_follow_seconds(self) -> float:
        """Return how much longer to stream or poll the task. It is infinite unless the task is paused."""
        notices = () if self._task.answered_question else self._task.notices
        approval_ids = frozenset(notice.approval_id for notice in notices)
        if approval_ids != self._approval_ids:
            self._approval_ids = approval_ids
            self._paused_at = time.time()
            self.release_slot()
            if approval_ids:
                self._has_slot = self._agent._paused_task_slots.acquire(blocking=False)
                self._follow_until = time.monotonic() + (INITIAL_FOLLOW_SECONDS if self._has_slot else 0)
            else:
                self._follow_until = math.inf
        return max(self._follow_until - time.monotonic(), 0)

    async def wait_for_change(self) -> None:
        """Wait, with no connection to the callee, until the paused task should be fetched again."""
        self.release_slot()
        notices = self._task.notices
        pause_seconds = time.time() - self._paused_at
        reason = await self._agent._broker.approval_feeds.get().wait_for_change(
            self._approval_ids,
            expires_at=min(notice.expires_at for notice in notices),
            check_interval=min(max(pause_seconds, MIN_CHECK_INTERVAL_SECONDS), MAX_CHECK_INTERVAL_SECONDS),
            chain_id=notices[0].chain_id,
            seen_ids=self._seen_ids,
        )
        if reason is WakeReason.NOT_PENDING:
            # If the notices are unchanged after this, the next wait returns at once, unless the approval was reopened.
            self._follow_until = time.monotonic() + DECIDED_FOLLOW_SECONDS
        elif reason is WakeReason.NEW_APPROVAL:
            self._follow_until = time.monotonic() + NEW_APPROVAL_FOLLOW_SECONDS

    def release_slot(self) -> None:
        if self._has_slot:
            self._has_slot = False
            self._agent._paused_task_slots.release()
