"""While the database is unavailable, the broker returns 503 and the SDK retries."""

import asyncio
import contextlib
import sys

import httpx
import pytest

from tests.fault_injection.injectors import limit_file_size, stop_cluster
from tests.support.a2a_harness import A2AHarness, full_mesh_config, wait_for_notices
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.polling import wait_until


@pytest.fixture
def a2a_harness(broker, provider):
    return A2AHarness(broker, provider)


@pytest.mark.both_databases
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the file size of a running process")
async def test_each_operation_returns_503_during_an_outage_and_succeeds_afterwards(oauth, alice, replicas, cluster):
    replica, chain = replicas[0], await oauth.create_chain()
    await replica.start()
    token, approval = await oauth.get_approval_token(alice), await oauth.create_approval()
    await alice.approve(approval["url"])
    operations = [
        lambda: oauth.start(at=replica.at),
        lambda: oauth.exchange("travel", chain["travel"], "booking", at=replica.at),
        lambda: oauth.take_lease("travel", chain["travel"], at=replica.at),
        lambda: oauth.request_approval(chain["payments"], at=replica.at),
        lambda: oauth.poll(approval, at=replica.at),
        lambda: oauth.redeem(token, key=keys.pop(), at=replica.at),
        lambda: oauth.revoke("app", chain["lease"], at=replica.at),
    ]
    keys = ["one", "another"]  # The second key succeeds only if the failed attempt consumed nothing.
    async with contextlib.AsyncExitStack() as outage:
        if cluster:
            await outage.enter_async_context(stop_cluster(cluster))
        else:
            outage.enter_context(limit_file_size(replica, 0))
        for operation in operations:
            response = await operation()
            assert_oauth_error(response, "temporarily_unavailable", "database", 503)
            assert int(response.headers["Retry-After"]) > 0
    await replica.wait_until_ready()
    for operation in operations:
        assert_success(await operation())


@full_mesh_config
@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
async def test_a_paused_task_survives_a_database_crash(a2a_harness, alice, cluster):
    await a2a_harness.serve_agent("payments", a2a_harness.pay)
    task = await a2a_harness.send("payments")
    (notice,) = await wait_for_notices(task)
    async with stop_cluster(cluster):
        page = await alice.http.get(notice.url)
        assert (page.status_code, "Retry-After" in page.headers) == (503, True)
        await asyncio.sleep(1)

    async def is_available():
        return (await alice.http.get(notice.url)).is_success

    await wait_until(is_available)
    await alice.approve(notice.url)
    assert (await task.result()).text == "Paid"
    assert len(a2a_harness.charges) == 1
    assert await a2a_harness.list_approvals() == ["redeemed"]


@full_mesh_config
@pytest.mark.parametrize(
    ("member", "status_code"),
    [
        pytest.param("issued_token_type", None, id="hop lost"),
        pytest.param("issued_token_type", 503, id="hop unconfirmed"),
        pytest.param("auth_req_id", 503, id="approval request unconfirmed"),
        pytest.param("authorization_details", 503, id="poll unconfirmed"),
        pytest.param("receipt", 503, id="redeem unconfirmed"),
    ],
)
async def test_a_committed_operation_with_a_lost_response_pays_once(
    a2a_harness, alice, monkeypatch, member, status_code
):
    """If the database crashes during a commit, the broker can return 503 for an operation that was applied."""
    original_post, lost_urls = httpx.AsyncClient.post, []

    async def post_and_lose_response(self, url, **options):
        response = await original_post(self, url, **options)
        is_agent_request = options.get("data", {}).get("client_id") in ("booking", "payments")
        if not lost_urls and is_agent_request and f'"{member}":' in response.text:
            lost_urls.append(url)
            if status_code:
                return httpx.Response(status_code, json={"error": "temporarily_unavailable"}, request=response.request)
            raise httpx.ReadError("lost")
        return response

    monkeypatch.setattr(httpx.AsyncClient, "post", post_and_lose_response)
    await a2a_harness.serve_agent("booking", a2a_harness.relay("payments"))
    payments = await a2a_harness.serve_agent("payments", a2a_harness.pay)
    task = await a2a_harness.send("booking")
    await alice.approve((await wait_for_notices(task))[0].url)
    await task.result()
    assert len(lost_urls) == 1
    assert payments.runs == 1
    assert len(a2a_harness.charges) == 1
    assert await a2a_harness.list_approvals() == ["redeemed"]
