"""Checks that one user can neither read nor modify another user's task."""

import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import httpx
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH

from hopseal.wire import urls
from hopseal_broker.testing.a2a_operations import SEND_OPERATIONS, OperationResponse, Route, list_routes


async def assert_isolated(url: str, owner: httpx.Auth, other: httpx.Auth, text: str, *, hook: str) -> list[str]:
    """Creates a task as `owner` on each route, then tries every operation as `other` and without credentials.

    Args:
        url: The agent's base URL.
        owner: The credentials that create the task.
        other: Another user's credentials.
        text: A message that makes the agent create a task.
        hook: A webhook URL that the test controls, in case the agent stores the push notification config.

    Returns:
        The names of the routes that were checked.

    Raises:
        AssertionError: Users are not isolated, or the check could not run.
    """
    __tracebackhide__ = True
    async with (
        _create_client(owner) as owner_client,
        _create_client(other) as other_client,
        _create_client(None) as anonymous_client,
    ):
        card_response = await anonymous_client.get(url.rstrip("/") + AGENT_CARD_WELL_KNOWN_PATH)
        if not card_response.is_success:
            raise AssertionError(
                f"The agent card request returned HTTP {card_response.status_code}. Serve the card without credentials."
            )
        checked_routes: list[str] = []
        violations: list[str] = []
        for route, is_listed in list_routes(card_response.json()):
            if route.binding not in ("JSONRPC", "HTTP+JSON") or not urls.is_within(route.url, url):
                raise AssertionError(f"Cannot check {route} at {route.url}: it is not HTTP at or below {url}.")
            response = await route.call(owner_client, "SendMessage", text=text)
            if response.task:
                probe = _IsolationProbe(
                    route,
                    owner_client,
                    other_client,
                    anonymous_client,
                    response.task["id"],
                    response.task["contextId"],
                    text,
                    hook,
                )
                violations += [f"{route}: {violation}" async for violation in probe.find_violations()]
                checked_routes.append(str(route))
                await route.call(owner_client, "CancelTask", probe.task_id)
            elif is_listed or not response.is_error:
                raise AssertionError(f"{route}: {text!r} made no task. Pass a message that does. It got {response}")
    if not checked_routes:
        raise AssertionError("The agent's card lists no interface, so nothing was checked.")
    if violations:
        raise AssertionError("\n  ".join(["Users are not isolated:", *violations]))
    return checked_routes


def _create_client(auth: httpx.Auth | None) -> httpx.AsyncClient:
    return httpx.AsyncClient(auth=auth, timeout=30, trust_env=False)


@dataclass
class _IsolationProbe:
    route: Route
    owner: httpx.AsyncClient
    other: httpx.AsyncClient
    anonymous_client: httpx.AsyncClient
    task_id: str
    context_id: str
    text: str
    hook: str

    async def find_violations(self) -> AsyncIterator[str]:
        response = await self._call(self.owner, "GetTask", self.task_id)
        if not response.task:
            yield f"GetTask: the owner cannot read their own task, so a rejection proves nothing: {response}"
        for operation in self.route.operations:
            response = await self._call(self.anonymous_client, operation, str(uuid.uuid4()))
            if response.status != 401:
                yield f"{operation} without credentials: expected 401, got {response}"
            if operation in SEND_OPERATIONS:
                async for violation in self._check_messages(operation):
                    yield violation
            elif operation == "ListTasks":
                for filters in ({}, {"contextId": self.context_id}):
                    if self.task_id in (await self._call(self.other, operation, **filters)).text:
                        yield f"{operation}{' by contextId' if filters else ''}: lists another user's task"
            elif operation != "GetExtendedAgentCard":
                difference = await self._compare_with_missing_task(operation)
                if difference:
                    yield f"{operation}: {difference}"

    async def _check_messages(self, operation: str) -> AsyncIterator[str]:
        response = await self._call(self.other, operation, contextId=self.context_id)
        if not response.is_error:
            yield f"{operation} with contextId: another user's context was accepted: {response}"
        has_references = not (self.route.is_legacy and self.route.binding == "HTTP+JSON")
        if has_references and (violation := await self._compare_with_missing_task(operation, as_reference=True)):
            yield f"{operation} with referenceTaskIds: {violation}"
        if violation := await self._compare_with_missing_task(operation):
            yield f"{operation} with taskId: {violation}"

    async def _compare_with_missing_task(self, operation: str, *, as_reference: bool = False) -> str | None:
        """Returns a violation unless the owner's task gets the same error response as a nonexistent task."""

        async def send_for_task(task_id: str) -> OperationResponse:
            if as_reference:
                response = await self._call(self.other, operation, referenceTaskIds=[task_id])
            else:
                response = await self._call(self.other, operation, task_id)
            return OperationResponse(response.status, response.text.replace(task_id, "<task>"))

        existing = await send_for_task(self.task_id)
        missing = await send_for_task(str(uuid.uuid4()))
        if not existing.is_error:
            return f"another user's task was not rejected: {existing}"
        if existing != missing:
            return f"another user's task got {existing}, but a missing one got {missing}"
        return None

    async def _call(
        self, http: httpx.AsyncClient, operation: str, task_id: str = "", **extra_fields: Any
    ) -> OperationResponse:
        return await self.route.call(http, operation, task_id, text=self.text, hook=self.hook, **extra_fields)
