"""Webhooks, against a stub resolver and a mock transport."""

import asyncio

import httpx
import pytest
from a2a.server.tasks import BasePushNotificationSender, InMemoryPushNotificationConfigStore
from a2a.types import TaskPushNotificationConfig, TaskState
from a2a.utils.errors import InvalidParamsError

from tests.support.a2a_harness import (
    build_card,
    build_send_request,
    complete_task,
    full_mesh_config,
    request_input,
    send_and_get_last_event,
    send_and_get_task,
    wait_for_task_state,
)

pytestmark = full_mesh_config


def build_push_card():
    agent_card = build_card()
    agent_card.capabilities.push_notifications = True
    return agent_card


def build_request_with_webhook(url, **fields):
    send_request = build_send_request(**fields)
    send_request.configuration.task_push_notification_config.url = url
    return send_request


async def test_without_the_guard_any_url_is_called(a2a_harness, mock_network):
    config_store = InMemoryPushNotificationConfigStore()
    sender = BasePushNotificationSender(httpx.AsyncClient(transport=mock_network.transport), config_store)
    await a2a_harness.serve_unguarded_agent(
        "travel", complete_task, agent_card=build_push_card(), push_config_store=config_store, push_sender=sender
    )
    async with a2a_harness.open_stock_client("travel") as client:
        await send_and_get_last_event(client, build_request_with_webhook("http://inner.test/"))
    assert mock_network.requests[0].url == "http://inner.test/"


@pytest.mark.parametrize("url", ["http://hook.test/", "https://inner.test/", "https://user@hook.test/", "nonsense"])
async def test_only_a_public_https_url_is_accepted(a2a_harness, mock_network, url):
    scripted_executor = await a2a_harness.serve_agent("travel", request_input, agent_card=build_push_card())
    async with a2a_harness.open_stock_client("travel") as client:
        with pytest.raises(InvalidParamsError, match="public address"):
            await send_and_get_last_event(client, build_request_with_webhook(url))
        with pytest.raises(InvalidParamsError, match="public address"):
            await client.create_task_push_notification_config(
                TaskPushNotificationConfig(task_id=(await send_and_get_task(client)).id, url=url)
            )
    assert scripted_executor.runs == 1
    assert mock_network.requests == []


async def test_a_webhook_has_its_own_token_and_follows_neither_a_redirect_nor_dns_rebinding(a2a_harness, mock_network):
    await a2a_harness.serve_agent("travel", request_input, agent_card=build_push_card())
    async with a2a_harness.open_stock_client("travel") as client:
        config = TaskPushNotificationConfig(task_id=(await send_and_get_task(client)).id, url="https://hook.test/")
        token = (await client.create_task_push_notification_config(config)).token
        await send_and_get_task(client, task_id=config.task_id)
        sent_requests = list(mock_network.requests)
        mock_network.addresses["hook.test"] = "10.0.0.7"
        await send_and_get_task(client, task_id=config.task_id)
    assert token
    assert {(request.url.host, request.headers["X-A2A-Notification-Token"]) for request in sent_requests} == {
        ("93.184.215.14", token)
    }
    assert not any("Authorization" in request.headers for request in sent_requests)
    assert mock_network.requests == sent_requests


async def test_a_webhook_is_disabled_when_the_hop_that_registered_it_is_revoked(
    a2a_harness, broker, mock_network, advance_clock
):
    await a2a_harness.serve_agent("travel", request_input, agent_card=build_push_card())
    chain = await a2a_harness.start_chain("travel")
    async with (
        a2a_harness.open_stock_client("travel") as client,
        httpx.AsyncClient(auth=chain.auth(a2a_harness.url("travel"))) as http,
    ):
        task = await send_and_get_task(client)
        url = f"{a2a_harness.url('travel')}/tasks/{task.id}/pushNotificationConfigs"
        push_config = {"url": "https://hook.test/"}
        (await http.post(url, json=push_config, headers={"A2A-Version": "1.0"})).raise_for_status()
        await send_and_get_task(client, task_id=task.id)
        assert mock_network.requests
        await chain.end()
        await asyncio.sleep(1)
        mock_network.requests.clear()
        await send_and_get_task(client, task_id=task.id)
        await wait_for_task_state(client, task.id, TaskState.TASK_STATE_INPUT_REQUIRED)
    assert mock_network.requests == []


async def test_a_webhook_in_the_send_request_receives_the_tasks_updates(a2a_harness, mock_network):
    await a2a_harness.serve_agent("travel", complete_task, agent_card=build_push_card())
    async with a2a_harness.open_stock_client("travel") as client:
        await send_and_get_last_event(client, build_request_with_webhook("https://hook.test/"))
    assert b"TASK_STATE_COMPLETED" in mock_network.requests[-1].content
