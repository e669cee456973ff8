"""Client-side latency of each protocol step, one request at a time: `python -m bench.steps`."""

import asyncio
import time

from bench.deployment import Deployment, deploy_broker
from bench.timing import Timings
from hopseal.wire.tokens import Hop
from hopseal_trip import booking, payments, travel

RUN_COUNT = 100


async def measure_steps(deployment: Deployment, timings: Timings, name: str) -> None:
    user = await deployment.local_broker.person(name)
    with timings.measure("Consent page, Allow, and the code's exchange"):
        chain = await deployment.start_chain(user)
    hop = await deployment.exchange_hop(
        "travel", await chain.auth(deployment.local_broker.url("travel")).token(), "booking"
    )
    with timings.measure("Hop"):
        hop = await deployment.exchange_hop("booking", hop, "payments")
    with timings.measure("Approval request"):
        approval = await deployment.request_approval(hop)
    with timings.measure("Inbox page"):
        (url,) = await user.inbox()
    with timings.measure("Approval page and Approve"):
        await user.approve(url)
    with timings.measure("Token poll, once approved"):
        token = await deployment.poll_approval_token(approval)
    with timings.measure("Redeem"):
        await deployment.redeem(token)
    with timings.measure("The trip through three agents, with its approval"):
        task = await chain.send(deployment.local_broker.url("travel"), "Two nights in Lisbon")
        async for notices in task.follow():
            for notice in notices:
                await user.approve(notice.url)
        await task.result()
    with timings.measure("Introspect"):
        await deployment.local_broker.agent("payments")._broker.post("introspection_endpoint", {"token": hop})
    revoked = asyncio.Event()
    agent = deployment.local_broker.agent("payments")
    agent._broker.feed.watch(
        Hop.from_claims(await agent._broker.verify(hop, Hop.typ), audience=agent.url, now=time.time()), "", revoked.set
    )
    with timings.measure("End a chain, until its last agent is notified"):
        with timings.measure("End a chain"):
            await chain.end()
        await revoked.wait()


async def main() -> None:
    timings = Timings()
    async with deploy_broker() as deployment:
        local_broker = deployment.local_broker
        await local_broker.host("travel", travel.create_app(local_broker.agent("travel"), local_broker.url("booking")))
        await local_broker.host(
            "booking", booking.create_app(local_broker.agent("booking"), local_broker.url("payments"))
        )
        await local_broker.host("payments", payments.create_app(local_broker.agent("payments"), payments.Processor()))
        for index in range(RUN_COUNT):
            await measure_steps(deployment, timings, f"user-{index}")
    timings.print_table()


if __name__ == "__main__":
    asyncio.run(main())
