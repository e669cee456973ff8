import asyncio
import json

import pytest

from tests.broker.notifications.support import wait_for_empty_queue
from tests.support.processes import run_replica

pytestmark = [pytest.mark.both_databases, pytest.mark.broker(max_pending=20)]


@pytest.fixture
def notify(receiver):
    return {"people": {"corp|alice": [f"json://127.0.0.1:{receiver.port}/hook"]}}


async def test_one_replica_sends_each_push_and_recovers_expired_claims(broker, oauth, receiver, advance_clock):
    async def receive_link():
        return json.loads((await receiver.wait_for_request("/hook"))[1])["message"]

    chain, release = await oauth.create_chain(), asyncio.Event()
    async with run_replica(broker.config_file) as replica:
        approvals = await asyncio.gather(
            *(oauth.create_approval(chain=chain, at=(None, replica.at)[index % 2]) for index in range(10))
        )
        await wait_for_empty_queue(broker)
        assert sorted([await receive_link() for _ in approvals]) == sorted(approval["url"] for approval in approvals)
        assert receiver.requests["/hook"].empty()

        async with broker.stopped():
            receiver.responses["/hook"] = [release]  # The process dies holding the claim, with nothing accepted.
            approval = await oauth.create_approval(chain=chain, at=replica.at)
            await receive_link()
            replica.kill()
            await replica.wait()
            release.set()
            advance_clock(31)
    assert await receive_link() == approval["url"]
    await wait_for_empty_queue(broker)
