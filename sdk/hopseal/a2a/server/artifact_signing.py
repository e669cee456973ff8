"""Adds the artifact signature to the event that completes a task."""

import contextlib
import copy
import logging

from a2a.server.events import Event, EventQueue
from a2a.types import Task, TaskArtifactUpdateEvent, TaskState, TaskStatusUpdateEvent
from a2a.utils.errors import InvalidAgentResponseError

from hopseal.a2a.compatibility import append_artifact_to_task
from hopseal.a2a.protocol.artifact_signatures import (
    ARTIFACT_SIGNATURE_TYP,
    SERIALIZATION_ERRORS,
    build_signature_claims,
)
from hopseal.server.response_signing import disable_response_signing
from hopseal.wire import jose
from hopseal.wire.constants import CONSENT_EXTENSION

log = logging.getLogger(__name__)


class ArtifactSigningQueue(EventQueue):
    """Builds the artifacts as a2a-sdk's store will, and signs them in the event that completes the task."""

    def __init__(self, queue: EventQueue, task: Task | None, key: jose.PrivateKey, chain_id: str) -> None:
        self._queue, self._key, self._chain_id = queue, key, chain_id
        self._task = Task(artifacts=task.artifacts if task else ())
        disable_response_signing()

    async def enqueue_event(self, event: Event) -> None:
        match event:
            case Task():
                self._task = Task(artifacts=event.artifacts)
            case TaskArtifactUpdateEvent():
                event = copy.deepcopy(event)  # The executor may reuse its own before the store has read it.
                with contextlib.suppress(InvalidAgentResponseError):  # a2a-sdk fails the task for the same error.
                    append_artifact_to_task(self._task, event)
            case TaskStatusUpdateEvent() if event.status.state == TaskState.TASK_STATE_COMPLETED:
                self._task.id = event.task_id
                try:
                    claims = build_signature_claims(self._task, self._chain_id)
                except SERIALIZATION_ERRORS:
                    log.error("Could not sign a task's artifacts in chain %s: they have no JSON form", self._chain_id)
                else:
                    signature = self._key.sign(claims, typ=ARTIFACT_SIGNATURE_TYP, kid=self._key.public.thumbprint)
                    event.metadata[CONSENT_EXTENSION] = {"seal": signature}
        await self._queue.enqueue_event(event)
