"""`serve`, tested with unmodified a2a-sdk clients."""

import json
import logging

import httpx
import pytest
from a2a import types
from a2a.helpers import get_message_text
from a2a.plugins import sequential
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import TaskState
from a2a.utils.errors import TaskNotFoundError
from google.protobuf.json_format import MessageToDict
from starlette.applications import Starlette

import hopseal
from hopseal.wire.constants import CONSENT_EXTENSION
from hopseal_broker.testing.loopback import bind_socket, serve_app
from tests.support.a2a_harness import (
    BINDINGS,
    ReplaceableApp,
    ScriptedExecutor,
    build_agent_message,
    build_card,
    build_send_request,
    full_mesh_config,
    send_and_get_task,
    wait_for_notices,
)
from tests.support.polling import wait_until
from tests.support.sample_config import BOOK, CHARGE

pytestmark = full_mesh_config
CARD_PATH = "/.well-known/agent-card.json"


async def send_greeting(context, updater):
    await updater.complete(build_agent_message(updater, f"Hello {hopseal.caller().principal}"))


async def test_the_card_names_the_scheme_the_scopes_and_the_extension(a2a_harness, broker):
    agent_card = build_card()
    agent_card.security_requirements.add().schemes["hopseal"].list.append(CHARGE)
    await a2a_harness.serve_agent("travel", send_greeting, agent_card=agent_card, scopes=[BOOK])
    async with httpx.AsyncClient() as http:
        served_card = (await http.get(broker.url("travel") + CARD_PATH)).json()
    scheme = served_card["securitySchemes"]["hopseal"]["oauth2SecurityScheme"]
    assert scheme["oauth2MetadataUrl"] == f"{broker.issuer}/.well-known/oauth-authorization-server"
    assert scheme["flows"]["authorizationCode"]["pkceRequired"]
    assert served_card["securityRequirements"] == [{"schemes": {"hopseal": {"list": [CHARGE, BOOK]}}}]
    assert [extension["uri"] for extension in served_card["capabilities"]["extensions"]] == [CONSENT_EXTENSION]
    assert [interface["protocolBinding"] for interface in served_card["supportedInterfaces"]] == BINDINGS
    assert not agent_card.supported_interfaces


@pytest.mark.parametrize("binding", BINDINGS)
async def test_the_cards_scopes_are_enforced(a2a_harness, binding):
    agent_card = build_card(interface=(a2a_harness.url("travel"), binding))
    agent_card.security_requirements.add().schemes["hopseal"].list.append(CHARGE)
    scripted_executor = await a2a_harness.serve_agent("travel", send_greeting, agent_card=agent_card)
    with pytest.raises(hopseal.DelegationFailed, match=f"insufficient_scope.*{CHARGE}"):
        await a2a_harness.send("travel", scopes=[BOOK])
    assert scripted_executor.runs == 0


async def test_serve_rejects_an_unsupported_card(broker):
    other_scheme_card = build_card()
    other_scheme_card.security_requirements.add().schemes["key"].list.append("x")
    for agent_card, expected_message in [
        (build_card(interface=("https://elsewhere.test", "JSONRPC")), "at or below"),
        (build_card(interface=(broker.url("travel"), "GRPC")), "not JSONRPC or HTTP"),
        (other_scheme_card, "one security requirement"),
    ]:
        with pytest.raises(ValueError, match=expected_message):
            hopseal.a2a.serve(broker.agent("travel"), agent_card, ScriptedExecutor(send_greeting))


async def test_every_operation_requires_authentication(a2a_harness):
    scripted_executor = await a2a_harness.serve_agent("travel", send_greeting)
    body = MessageToDict(build_send_request())
    async with httpx.AsyncClient(base_url=a2a_harness.url("travel"), headers={"A2A-Version": "1.0"}) as http:
        for method, path in [
            ("POST", "/"),
            ("POST", "/message:send"),
            ("POST", "/message:stream"),
            ("POST", "/.well-known/message:send"),
            ("POST", f"{CARD_PATH}/message:send"),
            ("GET", "/tasks"),
            ("GET", "/tenant/tasks"),
            ("GET", "/extendedAgentCard"),
        ]:
            response = await http.request(method, path, json=body, headers={"Host": f"a.test{CARD_PATH}?x="})
            assert response.status_code == 401, path
    assert scripted_executor.runs == 0


async def test_the_extension_header_is_echoed_only_when_requested(a2a_harness):
    await a2a_harness.serve_agent("travel", send_greeting)
    url = a2a_harness.url("travel")
    async with httpx.AsyncClient(
        auth=(await a2a_harness.start_chain("travel")).auth(url), headers={"A2A-Version": "1.0"}
    ) as http:
        response = await http.get(f"{url}/tasks", headers={"A2A-Extensions": f"urn:other, {CONSENT_EXTENSION}"})
        assert response.status_code == 200
        assert response.headers["A2A-Extensions"] == CONSENT_EXTENSION
        assert "A2A-Extensions" not in (await http.get(f"{url}/tasks")).headers


@pytest.mark.parametrize("binding", BINDINGS)
async def test_a_blocking_client_gets_the_pause_and_then_polls(a2a_harness, alice, binding):
    await a2a_harness.serve_chain()
    async with a2a_harness.open_stock_client("travel", binding) as client:
        task = await send_and_get_task(client)
        extension_data = MessageToDict(task.status.message.metadata)[CONSENT_EXTENSION]
        assert task.status.state == TaskState.TASK_STATE_AUTH_REQUIRED
        assert extension_data["state"] == "USER_CONSENT_REQUIRED"
        assert len(extension_data["notices"]) == 1
        assert task.status.message.extensions == [CONSENT_EXTENSION]
        await alice.approve(get_message_text(task.status.message).split()[-1])

        async def is_completed():
            latest_task = await client.get_task(types.GetTaskRequest(id=task.id))
            return latest_task.status.state == TaskState.TASK_STATE_COMPLETED

        await wait_until(is_completed)
    assert len(a2a_harness.charges) == 1


@pytest.mark.parametrize("binding", BINDINGS)
async def test_a_stream_stays_open_through_the_pause(a2a_harness, alice, binding):
    await a2a_harness.serve_chain()
    states = []
    async with a2a_harness.open_stock_client("travel", binding, streaming=True) as client:
        async for event in client.send_message(build_send_request()):
            status = event.task.status if event.HasField("task") else event.status_update.status
            states.append(TaskState.Name(status.state).removeprefix("TASK_STATE_"))
            if status.state == TaskState.TASK_STATE_AUTH_REQUIRED:
                await alice.approve(get_message_text(status.message).split()[-1])
    assert states == ["SUBMITTED", "WORKING", "AUTH_REQUIRED", "WORKING", "COMPLETED"]


@pytest.mark.parametrize("binding", BINDINGS)
async def test_tasks_and_push_configs_belong_to_the_principal_and_the_calling_agent(a2a_harness, binding, mock_network):
    async def wait_for_input(context, updater):
        await updater.requires_input()

    agent_card = build_card()
    agent_card.capabilities.push_notifications = True
    scripted_executor = await a2a_harness.serve_agent("travel", wait_for_input, agent_card=agent_card)
    async with a2a_harness.open_stock_client("travel", binding) as owner_client:
        task_id = (await send_and_get_task(owner_client)).id
        push_config = types.TaskPushNotificationConfig(task_id=task_id, id="hook", url="https://hook.test")
        await owner_client.create_task_push_notification_config(push_config)
    config_key = {"task_id": task_id, "id": "hook"}
    for other_caller in ({"user": "bob"}, {"app": "mallory"}):
        async with a2a_harness.open_stock_client("travel", binding, streaming=True, **other_caller) as client:
            assert not (await client.list_tasks(types.ListTasksRequest())).tasks
            for operation in [
                client.get_task(types.GetTaskRequest(id=task_id)),
                client.cancel_task(types.CancelTaskRequest(id=task_id)),
                anext(client.subscribe(types.SubscribeToTaskRequest(id=task_id))),
                send_and_get_task(client, task_id=task_id),
                client.create_task_push_notification_config(push_config),
                client.get_task_push_notification_config(types.GetTaskPushNotificationConfigRequest(**config_key)),
                client.delete_task_push_notification_config(
                    types.DeleteTaskPushNotificationConfigRequest(**config_key)
                ),
                client.list_task_push_notification_configs(
                    types.ListTaskPushNotificationConfigsRequest(task_id=task_id)
                ),
            ]:
                with pytest.raises(TaskNotFoundError):
                    await operation
    async with a2a_harness.open_stock_client("travel", binding) as later_chain_client:
        stored_config = await later_chain_client.get_task_push_notification_config(
            types.GetTaskPushNotificationConfigRequest(**config_key)
        )
    assert stored_config.url == push_config.url
    assert scripted_executor.runs == 1


@pytest.mark.parametrize("binding", BINDINGS)
async def test_an_exceptions_text_goes_only_to_the_log(a2a_harness, binding, caplog):
    async def raise_error(context, updater):
        raise RuntimeError("the password is swordfish")

    await a2a_harness.serve_agent("travel", raise_error)
    async with a2a_harness.open_stock_client("travel", binding) as client:
        task = await send_and_get_task(client)
    assert task.status.state == TaskState.TASK_STATE_FAILED
    assert "swordfish" not in str(task)
    assert "swordfish" in caplog.text


async def test_no_credential_reaches_a_log(a2a_harness, alice, caplog):
    caplog.set_level(logging.DEBUG)
    await a2a_harness.serve_chain()
    chain = await a2a_harness.start_chain("travel")
    delegation = await chain.send(a2a_harness.url("travel"), "Go")
    saved_chain = json.loads(chain.save())
    await alice.approve((await wait_for_notices(delegation))[0].url)
    await delegation.result()
    components = [delegation, delegation._remote_task, delegation._watcher]
    exposed_text = caplog.text + repr([chain, delegation, *map(vars, components)])
    for token in (saved_chain["chain"]["lease"], *saved_chain["tasks"][delegation.task_id][2]):
        assert token.split(".")[0] not in exposed_text  # All hops have the same JWT header.


async def test_require_rejects_the_task_and_names_the_scope(a2a_harness):
    async def require_mail_scope(context, updater):
        await hopseal.caller().require("mail:send")

    await a2a_harness.serve_agent("travel", require_mail_scope)
    with pytest.raises(hopseal.DelegationFailed, match=r"REJECTED.*mail:send"):
        await (await a2a_harness.send("travel")).result()


@pytest.fixture
def listener(request):
    """Bind a socket for the booking agent, and configure its URL with a base path."""
    with bind_socket() as bound_socket:
        url = f"http://127.0.0.1:{bound_socket.getsockname()[1]}/agents/booking"
        request.applymarker(pytest.mark.broker(agents={"booking": {"url": url}}))
        yield bound_socket


@pytest.mark.parametrize("binding", BINDINGS)
@pytest.mark.parametrize("strips_path", [False, True], ids=["proxy keeps the path", "proxy strips the path"])
async def test_an_agent_url_may_have_a_base_path(listener, a2a_harness, broker, binding, strips_path):
    app = hopseal.a2a.serve(
        broker.agent("booking"),
        build_card(interface=(broker.url("booking"), binding)),
        ScriptedExecutor(send_greeting),
    )

    async def forward_request(scope, receive, send):
        if strips_path and scope["type"] == "http":
            raw_path = scope["raw_path"].removeprefix(b"/agents/booking") or b"/"
            scope = {**scope, "path": scope["path"].removeprefix("/agents/booking") or "/", "raw_path": raw_path}
        await app(scope, receive, send)

    async with serve_app(forward_request, listener):
        assert (await (await a2a_harness.send("booking")).result()).text == "Hello corp|alice"


async def test_an_existing_server_can_use_the_components_separately(a2a_harness, broker, alice):
    agent = broker.agent("payments")
    store = InMemoryTaskStore()
    scripted_executor = ScriptedExecutor(a2a_harness.pay)
    agent_card = build_card(interface=(f"{agent.url}/rpc", "JSONRPC"))
    wrapped_executor = hopseal.a2a.Executor(scripted_executor)
    handler = DefaultRequestHandler(
        wrapped_executor, store, agent_card, plugins=sequential(hopseal.a2a.Plugin(agent, wrapped_executor, store))
    )
    routes = create_agent_card_routes(agent_card, hopseal.a2a.card_modifier(agent)) + create_jsonrpc_routes(
        handler, "/rpc"
    )
    replaceable_app = ReplaceableApp(Starlette(routes=routes))
    await broker.host("payments", replaceable_app)
    with pytest.raises(hopseal.DelegationFailed, match=r"did not pass hopseal\.Middleware"):
        await a2a_harness.send("payments")

    replaceable_app.app = hopseal.Middleware(replaceable_app.app, agent, public=[CARD_PATH])
    delegation = await a2a_harness.send("payments")
    await alice.approve((await wait_for_notices(delegation))[0].url)
    assert (await delegation.result()).text == "Paid"
    assert scripted_executor.runs == 1
    await handler.aclose()
