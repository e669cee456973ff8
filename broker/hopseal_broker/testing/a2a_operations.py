"""Sends each A2A operation as raw HTTP, on any binding and version, so that responses can be compared exactly."""

import asyncio
import json
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import httpx

RESPONSE_TIMEOUT_SECONDS = 10
CONFIG_ID = "isolation-check"

_PUSH_PATH = "/tasks/{id}/pushNotificationConfigs"


class _WireNames(NamedTuple):
    rest: str
    legacy_rpc: str | None  # The JSON-RPC method in A2A 0.3.


OPERATIONS = {
    "SendMessage": _WireNames("POST /message:send", "message/send"),
    "SendStreamingMessage": _WireNames("POST /message:stream", "message/stream"),
    "GetTask": _WireNames("GET /tasks/{id}", "tasks/get"),
    "ListTasks": _WireNames("GET /tasks", None),
    "SubscribeToTask": _WireNames("POST /tasks/{id}:subscribe", "tasks/resubscribe"),
    "CreateTaskPushNotificationConfig": _WireNames(f"POST {_PUSH_PATH}", "tasks/pushNotificationConfig/set"),
    "GetTaskPushNotificationConfig": _WireNames(f"GET {_PUSH_PATH}/{CONFIG_ID}", "tasks/pushNotificationConfig/get"),
    "ListTaskPushNotificationConfigs": _WireNames(f"GET {_PUSH_PATH}", "tasks/pushNotificationConfig/list"),
    "DeleteTaskPushNotificationConfig": _WireNames(
        f"DELETE {_PUSH_PATH}/{CONFIG_ID}", "tasks/pushNotificationConfig/delete"
    ),
    "CancelTask": _WireNames("POST /tasks/{id}:cancel", "tasks/cancel"),
    "GetExtendedAgentCard": _WireNames("GET /extendedAgentCard", "agent/getAuthenticatedExtendedCard"),
}
SEND_OPERATIONS = ("SendMessage", "SendStreamingMessage")


@dataclass(frozen=True)
class OperationResponse:
    """An HTTP response, or the first event of a stream. `status` is 0 after a timeout or a transport error."""

    status: int
    text: str

    def __str__(self) -> str:
        return f"{self.status} {self.text[:200]}"

    @property
    def body(self) -> dict[str, Any]:
        try:
            body = json.loads(self.text)
        except ValueError:
            return {}
        return body if isinstance(body, dict) else {}

    @property
    def is_error(self) -> bool:
        return self.status >= 400 or "error" in self.body

    @property
    def task(self) -> dict[str, Any]:
        """The task in the response, or an empty dict if there is none."""
        result = self.body.get("result", self.body)
        task: dict[str, Any] = result.get("task", result)
        return task if "id" in task and "status" in task else {}


@dataclass(frozen=True)
class Route:
    """One interface of an agent: a URL, a protocol binding, a protocol version and an optional tenant."""

    url: str
    binding: str
    is_legacy: bool = False  # A2A 0.3
    tenant: str = ""

    def __str__(self) -> str:
        tenant_suffix = " with a tenant" if self.tenant else ""
        return f"{self.binding} {self.version}{tenant_suffix}"

    @property
    def version(self) -> str:
        return "0.3" if self.is_legacy else "1.0"

    @property
    def operations(self) -> list[str]:
        """The operations that this route defines. A2A 0.3 lacks one on each binding."""
        unsupported = "ListTasks" if self.binding == "JSONRPC" else "DeleteTaskPushNotificationConfig"
        return [name for name in OPERATIONS if not (self.is_legacy and name == unsupported)]

    async def call(
        self,
        http: httpx.AsyncClient,
        operation: str,
        task_id: str = "",
        *,
        text: str = "",
        hook: str = "",
        **extra_fields: Any,
    ) -> OperationResponse:
        """Sends one operation and returns its response.

        Args:
            http: The client, which supplies any credentials.
            operation: A key of `OPERATIONS`.
            task_id: The task that the operation refers to.
            text: The message text, for a send operation.
            hook: The webhook URL, for creating a push notification config.
            **extra_fields: Message fields for a send operation, or filters for `ListTasks`.
        """
        fields = self._build_fields(operation, task_id, text, hook, extra_fields)
        if self.binding == "JSONRPC":
            request = self._build_jsonrpc_request(http, operation, fields)
        else:
            method, url = self._get_rest_target(operation, task_id)
            if method == "POST":
                request = http.build_request(method, url, json=fields)
            else:
                request = http.build_request(method, url, params=extra_fields)
        request.headers["A2A-Version"] = self.version
        return await _send_request(http, request)

    def _build_jsonrpc_request(self, http: httpx.AsyncClient, operation: str, fields: dict[str, Any]) -> httpx.Request:
        method = OPERATIONS[operation].legacy_rpc if self.is_legacy else operation
        if self.tenant:
            fields = fields | {"tenant": self.tenant}
        return http.build_request(
            "POST", self.url, json={"jsonrpc": "2.0", "id": 1, "method": method, "params": fields}
        )

    def _get_rest_target(self, operation: str, task_id: str) -> tuple[str, str]:
        method, path = OPERATIONS[operation].rest.format(id=task_id).split()
        if self.is_legacy:
            path = "/v1" + path.replace("/extendedAgentCard", "/card")
        if self.tenant:
            path = f"/{self.tenant}{path}"
        return method, self.url.rstrip("/") + path

    def _build_fields(
        self, operation: str, task_id: str, text: str, hook: str, extra_fields: dict[str, Any]
    ) -> dict[str, Any]:
        if operation in SEND_OPERATIONS:
            return self._build_send_parameters(text, extra_fields | ({"taskId": task_id} if task_id else {}))
        if operation in ("ListTasks", "GetExtendedAgentCard"):
            return extra_fields
        if "Push" not in operation:
            return {"id": task_id}
        config = {"id": CONFIG_ID, "url": hook}
        if operation.startswith("Create"):
            if not self.is_legacy:
                return {"taskId": task_id, **config}
            if self.binding == "JSONRPC":
                return {"taskId": task_id, "pushNotificationConfig": config}
            return {"configId": CONFIG_ID, "config": {"pushNotificationConfig": config}}
        task_key = "id" if self.is_legacy else "taskId"
        if operation.startswith("List"):
            return {task_key: task_id}
        config_key = "pushNotificationConfigId" if self.is_legacy else "id"
        return {task_key: task_id, config_key: CONFIG_ID}

    def _build_send_parameters(self, text: str, extra_fields: dict[str, Any]) -> dict[str, Any]:
        message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", **extra_fields}
        if not self.is_legacy:
            return {"message": message | {"parts": [{"text": text}]}, "configuration": {"returnImmediately": True}}
        if self.binding == "JSONRPC":
            message |= {"kind": "message", "role": "user", "parts": [{"kind": "text", "text": text}]}
        else:
            message |= {"content": [{"text": text}]}
        return {"message": message, "configuration": {"blocking": False}}


def list_routes(card: Mapping[str, Any]) -> Iterator[tuple[Route, bool]]:
    """Yields each possible route, and whether `card` lists it.

    a2a-sdk can serve tenant routes and A2A 0.3 without listing them in the card.
    """
    listed_routes = [
        Route(
            interface["url"],
            interface["protocolBinding"],
            is_legacy=interface.get("protocolVersion", "").startswith("0."),
            tenant=interface.get("tenant", ""),
        )
        for interface in card.get("supportedInterfaces", ())
    ]
    routes = list(listed_routes)
    for route in listed_routes:
        routes.append(Route(route.url, route.binding, tenant="tenant"))
        routes.append(Route(route.url, route.binding, is_legacy=True))
    for route in dict.fromkeys(routes):
        yield route, route in listed_routes


async def _send_request(http: httpx.AsyncClient, request: httpx.Request) -> OperationResponse:
    try:
        async with asyncio.timeout(RESPONSE_TIMEOUT_SECONDS):
            response = await http.send(request, stream=True)
            try:
                if not response.headers.get("content-type", "").startswith("text/event-stream"):
                    return OperationResponse(response.status_code, (await response.aread()).decode(errors="replace"))
                async for line in response.aiter_lines():
                    if line.startswith("data:"):
                        return OperationResponse(response.status_code, line.removeprefix("data:").strip())
                return OperationResponse(response.status_code, "(an empty stream)")
            finally:
                await response.aclose()
    except (TimeoutError, httpx.TransportError) as error:
        return OperationResponse(0, f"(no response: {type(error).__name__})")
