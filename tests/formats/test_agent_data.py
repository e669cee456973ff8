"""The current SDK continues from a format 1 task store and saved chain."""

import json

import pytest

import hopseal
from tests.formats.support import send_message, wait_for_task_state


@pytest.mark.both_databases
async def test_the_saved_chain_resumes_and_follows_its_tasks(saved_chain, executor):
    completed, waiting = saved_chain.tasks
    assert (await completed.result()).text == "booked"
    assert [notices async for notices in waiting.follow() if notices] == []
    assert waiting.needs_input
    await waiting.send("complete continued")
    assert (await waiting.result()).text == "continued"
    assert executor.commands == ["complete continued"]


async def test_a_repeated_message_id_gets_the_first_result(create_a2a_client, saved_chain, executor, state):
    client = create_a2a_client(saved_chain)
    task = (await send_message(client, "complete second", "client_context"))["task"]
    assert task["id"] == state["tasks"]["client_context"]["id"]
    assert task["artifacts"][0]["parts"] == [{"text": "first"}]
    assert (await send_message(client, "reply second", "reply"))["message"] == state["reply"]
    assert executor.commands == []


@pytest.mark.parametrize(("name", "prefix"), [("client_context", "trip-lisbon"), ("generated_context", "hs1.")])
async def test_a_context_and_its_task_keep_their_owner(create_a2a_client, saved_chain, app_agent, state, name, prefix):
    task_id, context_id = state["tasks"][name]["id"], state["tasks"][name]["context_id"]
    assert context_id.startswith(prefix)
    # The other user goes first, and would become the owner if the stored ownership were lost.
    other_user = create_a2a_client(hopseal.Chain.resume(app_agent, state["other_user_saved_chain"]))
    response = await send_message(other_user, "complete again", "new", contextId=context_id)
    assert "contextId is not available" in response["error"]["message"]
    assert (await other_user.get(f"/tasks/{task_id}")).status_code == 404
    response = await send_message(create_a2a_client(saved_chain), "complete again", "new", contextId=context_id)
    assert response["task"]["contextId"] == context_id


@pytest.mark.parametrize(("name", "text"), [("paid_without_key", "pay"), ("paid_with_key", "pay order-7")])
async def test_a_continued_task_does_not_pay_again(create_a2a_client, app_agent, executor, state, name, text):
    # The broker knows a request key only within one chain, so in a new chain the task store alone prevents it.
    chain = await hopseal.Chain.finish_login(app_agent, state["login"]["saved"], state["login"]["callback_url"])
    stored = state["tasks"][name]
    task = (await send_message(create_a2a_client(chain), text, "follow-up", taskId=stored["id"]))["task"]
    assert task["status"]["state"] == "TASK_STATE_FAILED"
    assert [receipt.id for receipt in executor.earlier_receipts] == [stored["receipt_id"]]


@pytest.mark.both_databases
async def test_the_killed_workers_task_fails_and_names_its_receipt(
    create_a2a_client, saved_chain, executor, alice, state
):
    stored = state["tasks"]["killed"]
    task = await wait_for_task_state(create_a2a_client(saved_chain), stored["id"], "TASK_STATE_FAILED")
    assert stored["receipt_id"] in json.dumps(task["status"]["message"]["parts"])
    assert (await alice.open(stored["pending_approval_url"])).find_values("data-state") == ["cancelled"]
    assert executor.commands == []
