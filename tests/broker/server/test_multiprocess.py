"""Several broker processes on one database."""

import asyncio
from collections import Counter

import pytest

from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.processes import run_replica

pytestmark = pytest.mark.both_databases


async def test_fifty_redemptions_at_two_processes_give_one_success(oauth, alice, broker):
    async with run_replica(broker.config_file) as first_replica, run_replica(broker.config_file) as second_replica:
        for _ in range(3):
            token = await oauth.get_approval_token(alice)
            redemptions = [
                oauth.redeem(token, key=f"key-{index}", at=(first_replica, second_replica)[index % 2].at)
                for index in range(50)
            ]
            responses = await asyncio.gather(*redemptions)
            assert Counter(response.status_code for response in responses) == {200: 1, 409: 49}
            assert len({response.json()["receipt"] for response in responses}) == 1


async def test_acknowledged_writes_survive_sigkill(oauth, alice, broker):
    async with run_replica(broker.config_file) as replica:
        approval = await oauth.create_approval()
        poll_task = asyncio.create_task(oauth.poll(approval, wait=30, at=replica.at))
        await alice.approve(approval["url"])
        token = assert_success(await poll_task)["access_token"]
        proof = oauth.build_proof("app")
        hop = assert_success(await oauth.start(at=replica.at))["access_token"]
        assert_success(await oauth.start(at=replica.at, proof=proof))
        receipt = assert_success(await oauth.redeem(token, at=replica.at))["receipt"]
        replica.kill()
    error_body = assert_oauth_error(await oauth.redeem(token, key="key-2"), "already_redeemed", "another", 409)
    assert error_body["receipt"] == receipt
    assert_oauth_error(await oauth.start(proof=proof), "invalid_dpop_proof", "used before")
    assert_success(await oauth.exchange("travel", hop, "booking"))
