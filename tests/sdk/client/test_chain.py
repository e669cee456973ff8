"""`Chain`, and the trip example end to end."""

import asyncio
import json
import sys

import httpx
import pytest

import hopseal
from hopseal_trip import booking, payments, travel
from hopseal_trip.assistant import Assistant
from tests.support.a2a_harness import wait_for_notices

RESUME_SCRIPT = """
import asyncio, sys, hopseal

async def main():
    task = hopseal.Chain.resume(hopseal.Agent.from_env(), sys.stdin.read()).tasks[-1]
    async for notices in task.follow():
        for notice in notices:
            print(notice.url, flush=True)
    print((await task.result()).text)

asyncio.run(main())
"""


@pytest.fixture
def assistant(broker):
    return Assistant(broker.agent("app"), broker.url("travel"), f"{broker.url('app')}/callback")


async def test_the_trip_is_booked_and_paid_for_once(broker, assistant):
    processor, session, alice = payments.Processor(), {}, await broker.person("alice")
    await broker.host("travel", travel.create_app(broker.agent("travel"), broker.url("booking")))
    await broker.host("booking", booking.create_app(broker.agent("booking"), broker.url("payments")))
    await broker.host("payments", payments.create_app(broker.agent("payments"), processor))

    chain = await assistant.callback(session, await alice.allow(await assistant.sign_in(session)))
    await assistant.book(session, "Two nights in Lisbon")
    async for notice in assistant.notices(session):
        assert (notice.state, notice.chain_id, processor.charges) == ("USER_CONSENT_REQUIRED", chain.id, {})
        await alice.approve(notice.url)
    trip = await assistant.outcome(session)
    await assistant.sign_out(session)

    (receipt,) = trip.receipts
    assert receipt.path == ("app", "travel", "booking", "payments")
    assert processor.charges == {receipt.id: payments.Charge("local|alice", "412.50", "EUR", payments.HOTEL)}
    assert trip.text.endswith("Paid 412.50 EUR to Hotel Lisboa.")


async def test_invalid_callback_is_rejected(broker, assistant, alice):
    agent, session = broker.agent("app"), {}
    callback_url = httpx.URL(await alice.allow(await assistant.sign_in(session)))
    for url, reason in [
        (callback_url.copy_set_param("state", "é"), "state is not this login's"),
        (callback_url.copy_remove_param("state"), "state is not this login's"),
        (callback_url.copy_set_param("iss", "https://other.test"), "iss is not"),
        (callback_url.copy_remove_param("iss"), "iss is not"),
        (callback_url.copy_remove_param("code"), "no code"),
        (callback_url.copy_set_param("error", "access_denied"), "access_denied"),
    ]:
        with pytest.raises(hopseal.HopsealError, match=reason):
            await hopseal.Chain.finish_login(agent, session["login"], str(url))
    assert (await hopseal.Chain.finish_login(agent, session["login"], str(callback_url))).principal == "corp|alice"


async def test_resume_rejects_text_that_this_agent_did_not_save(a2a_harness, broker):
    saved = (await a2a_harness.start_chain("travel")).save()
    for agent, text in [("travel", saved), ("app", ""), ("app", None), ("app", json.dumps([]))]:
        with pytest.raises(hopseal.HopsealError, match="not a chain that agent"):
            hopseal.Chain.resume(broker.agent(agent), text)


async def test_another_process_resumes_the_chain_and_its_task(a2a_harness, broker, alice, tmp_path):
    await a2a_harness.serve_chain()
    chain = await a2a_harness.start_chain("travel")
    await chain.send(a2a_harness.url("travel"), "Go")
    (tmp_path / "app.pem").write_bytes(broker.keys["app"].to_pem())
    env = {"HOPSEAL_ISSUER": broker.issuer, "HOPSEAL_AGENT_ID": "app", "HOPSEAL_KEY_FILE": str(tmp_path / "app.pem")}
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", RESUME_SCRIPT, stdin=pipe, stdout=pipe, env=env
    )
    process.stdin.write(chain.save().encode())
    process.stdin.close()
    await alice.approve((await process.stdout.readline()).decode().strip())
    assert (await process.stdout.read(), await process.wait(), len(a2a_harness.charges)) == (b"Paid\n", 0, 1)


async def test_ending_the_chain_cancels_its_approval_and_its_lease(a2a_harness):
    await a2a_harness.serve_chain()
    chain = await a2a_harness.start_chain("travel")
    await wait_for_notices(await chain.send(a2a_harness.url("travel"), "Go"))
    await chain.end()
    assert await a2a_harness.list_approvals() == ["cancelled"]
    with pytest.raises(hopseal.BrokerError, match=r"invalid_grant.*revoked"):
        await chain.send(a2a_harness.url("travel"), "Again")
