"""Verifies a completed task by its artifact signature or, for a callee that creates none, by a signed response."""

import httpx
from a2a.client import ClientCallContext
from a2a.types import GetTaskRequest, Task, TaskState

from hopseal.a2a.client import card_resolver
from hopseal.a2a.client.connection import CalleeConnection
from hopseal.a2a.protocol import artifact_signatures
from hopseal.errors import DelegationFailed
from hopseal.wire import jose
from hopseal.wire.response_signatures import REQUEST_HEADER, SIGNATURE_HEADER, verify_response


async def verify_completed_task(connection: CalleeConnection, task: Task, chain_id: str) -> None:
    """Replace `task`, in place, with what the callee signed. Raises DelegationFailed if no signature covers it."""
    auth = connection.auth
    if not artifact_signatures.get_artifact_signature(task):
        has_keys = await card_resolver.check_with_entry(auth, lambda entry: entry.keys is not None)
        if has_keys:
            # Only the callee knows whether it signs artifacts, so the absence of a signature must be signed too.
            task.CopyFrom(await _fetch_signed_task(connection, task.id))
            if not artifact_signatures.get_artifact_signature(task):
                return
    await card_resolver.check_with_entry(
        auth,
        lambda entry: artifact_signatures.verify_artifact_signature(
            task, chain_id, entry.url, entry.keys, is_v0_3=connection.is_v0_3
        ),
    )


async def _fetch_signed_task(connection: CalleeConnection, task_id: str) -> Task:
    responses: list[httpx.Response] = []

    async def record_response(response: httpx.Response) -> None:
        responses.append(response)

    async with connection.open_http_client() as http:
        http.event_hooks = {"response": [*http.event_hooks["response"], record_response]}
        context = ClientCallContext(service_parameters={REQUEST_HEADER: "1"})
        task = await connection.create_client(http).get_task(GetTaskRequest(id=task_id), context=context)
    await card_resolver.check_with_entry(
        connection.auth, lambda entry: _verify_response_signature(responses[-1], entry)
    )
    if task.id != task_id or task.status.state != TaskState.TASK_STATE_COMPLETED:
        raise DelegationFailed(f"The signed response from {connection.auth.url} does not hold the completed task.")
    return task


def _verify_response_signature(response: httpx.Response, entry: card_resolver.DirectoryEntry) -> None:
    if entry.keys is None:
        return
    description = f"The task at {entry.url} completed with no signature on its artifacts"
    signature = response.headers.get(SIGNATURE_HEADER)
    if signature is None:
        raise DelegationFailed(f"{description} or its response.")
    try:
        hop = jose.parse_unverified_claims(response.request.headers["Authorization"].partition(" ")[2])
        verify_response(entry.keys, signature, response.content, hop["jti"])
    except jose.InvalidToken as error:
        raise DelegationFailed(f"{description}. {error.describe('response signature')}") from None
