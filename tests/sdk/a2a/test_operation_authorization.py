"""Every operation is authorised before any lookup: on both bindings, with a tenant, and in 0.3."""

import httpx
import pytest
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryPushNotificationConfigStore, InMemoryTaskStore
from a2a.types import Task, TaskState
from starlette.applications import Starlette

from hopseal.http.ssrf import PublicTransport
from hopseal_broker.testing.a2a_operations import Route
from hopseal_broker.testing.isolation_check import assert_isolated
from tests.support.a2a_harness import BINDINGS, ScriptedExecutor, build_card, full_mesh_config
from tests.support.sample_config import BOOK, CHARGE

pytestmark = full_mesh_config
ROUTE_VARIANTS = [{}, {"tenant": "tenant"}, {"is_legacy": True}]


class UserRecordingMixin:
    """Records the user name of each call to a store."""

    def __init__(self):
        super().__init__()
        self.users = []

    def __getattribute__(self, name):
        member = super().__getattribute__(name)
        if name not in ("get", "list", "save", "delete", "get_info", "set_info", "delete_info"):
            return member

        def record_call(*args, **kwargs):
            self.users += [
                argument.user.user_name for argument in (*args, *kwargs.values()) if hasattr(argument, "user")
            ]
            return member(*args, **kwargs)

        return record_call


class RecordingTaskStore(UserRecordingMixin, InMemoryTaskStore):
    pass


class RecordingPushConfigStore(UserRecordingMixin, InMemoryPushNotificationConfigStore):
    pass


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    async def resolve_no_addresses(self, url):
        return []

    monkeypatch.setattr(PublicTransport, "resolve_public_addresses", resolve_no_addresses)
    mock = httpx.MockTransport(lambda request: httpx.Response(204))
    monkeypatch.setattr(PublicTransport, "handle_async_request", lambda _, request: mock.handle_async_request(request))


@pytest.fixture
def routes(a2a_harness):
    return [Route(a2a_harness.url("travel"), binding, **variant) for binding in BINDINGS for variant in ROUTE_VARIANTS]


@pytest.fixture
def webhook_url(a2a_harness):
    return f"{a2a_harness.url('app')}/hook"


async def request_more_input(context, updater):
    if not context.current_task:
        expected_status = {"state": TaskState.TASK_STATE_INPUT_REQUIRED}
        await updater.event_queue.enqueue_event(
            Task(id=context.task_id, context_id=context.context_id, status=expected_status)
        )
    else:
        await updater.requires_input()


def build_full_card(a2a_harness):
    agent_card = build_card()
    agent_card.capabilities.push_notifications = agent_card.capabilities.extended_agent_card = True
    for binding in BINDINGS:
        agent_card.supported_interfaces.add(
            url=a2a_harness.url("travel"), protocol_binding=binding, protocol_version="1.0"
        )
    return agent_card


async def serve_travel_agent(a2a_harness, **options):
    agent_card = build_full_card(a2a_harness)
    options |= {"extended_agent_card": agent_card, "enable_v0_3_compat": True}
    return await a2a_harness.serve_agent("travel", request_more_input, agent_card=agent_card, scopes=[BOOK], **options)


async def create_auth(a2a_harness, **options):
    return (await a2a_harness.start_chain("travel", **options)).auth(a2a_harness.url("travel"))


@pytest.mark.parametrize("other_caller", [{"user": "bob"}, {"app": "mallory"}], ids=["another user", "another agent"])
async def test_another_owners_task_is_reported_as_not_found_on_every_route(
    a2a_harness, routes, webhook_url, other_caller
):
    scripted_executor = await serve_travel_agent(a2a_harness)
    owner = await create_auth(a2a_harness)
    other = await create_auth(a2a_harness, **other_caller)
    checked_routes = await assert_isolated(a2a_harness.url("travel"), owner, other, "Go", hook=webhook_url)
    assert sorted(checked_routes) == sorted(map(str, routes))
    assert scripted_executor.runs == len(routes)


async def test_a_stock_server_with_no_authentication_fails_on_every_operation(a2a_harness, routes, webhook_url):
    agent_card = build_full_card(a2a_harness)
    config_store = InMemoryPushNotificationConfigStore()
    handler = DefaultRequestHandler(
        ScriptedExecutor(request_more_input),
        InMemoryTaskStore(),
        agent_card,
        push_config_store=config_store,
        extended_agent_card=agent_card,
    )
    rpc = create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)
    rest = create_rest_routes(handler, enable_v0_3_compat=True)
    await a2a_harness.broker.host("travel", Starlette(routes=[*create_agent_card_routes(agent_card), *rpc, *rest]))
    with pytest.raises(AssertionError) as error_info:
        await assert_isolated(
            a2a_harness.url("travel"),
            await create_auth(a2a_harness),
            await create_auth(a2a_harness, user="bob"),
            "Go",
            hook=webhook_url,
        )
    await handler.aclose()
    reported_failures = {tuple(line.strip().split(": ")[:2]) for line in str(error_info.value).splitlines()}
    expected_failures = set()
    for route in routes:
        for operation in route.operations:
            expected_failures.add((str(route), f"{operation} without credentials"))
            if operation.startswith("Send"):
                expected_failures |= {(str(route), f"{operation} with {field}") for field in ("taskId", "contextId")}
            elif operation != "GetExtendedAgentCard" and not (route.is_legacy and operation == "ListTasks"):
                expected_failures.add((str(route), operation))
    assert expected_failures - reported_failures == set()


async def test_no_store_is_accessed_for_an_unauthorized_caller(a2a_harness, routes, webhook_url):
    task_store = RecordingTaskStore()
    config_store = RecordingPushConfigStore()
    scripted_executor = await serve_travel_agent(a2a_harness, task_store=task_store, push_config_store=config_store)
    for credentials, expected_status in [(None, 401), (await create_auth(a2a_harness, scopes=[CHARGE]), 403)]:
        async with httpx.AsyncClient(auth=credentials) as http:
            for route in routes:
                for operation in route.operations:
                    response = await route.call(http, operation, "task", text="Go", hook=webhook_url)
                    assert response.status == expected_status, (route, operation)
    assert task_store.users == []
    assert config_store.users == []
    assert scripted_executor.runs == 0


async def test_a_push_config_is_restricted_to_its_owner(a2a_harness, routes, webhook_url):
    config_store = RecordingPushConfigStore()
    await serve_travel_agent(a2a_harness, push_config_store=config_store)
    async with (
        httpx.AsyncClient(auth=await create_auth(a2a_harness)) as alice,
        httpx.AsyncClient(auth=await create_auth(a2a_harness, user="bob")) as bob,
    ):
        for route in routes:
            task_id = (await route.call(alice, "SendMessage", text="Go")).task["id"]
            for operation in [name for name in route.operations if "Push" in name]:
                other_owner_response, missing_task_response = [
                    await route.call(bob, operation, argument, hook=webhook_url) for argument in (task_id, "none")
                ]
                assert other_owner_response.is_error and other_owner_response == missing_task_response, (
                    route,
                    operation,
                )
                owner_response = await route.call(alice, operation, task_id, hook=webhook_url)
                assert not owner_response.is_error and (webhook_url in owner_response.text or "Delete" in operation), (
                    route,
                    operation,
                    owner_response,
                )
            if not route.is_legacy:  # Only a card that lists a 0.3 interface has a 0.3 form.
                assert not (await route.call(alice, "GetExtendedAgentCard")).is_error, route
    assert len(set(config_store.users)) == 1
