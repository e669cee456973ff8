"""Ten minutes of steady load, printing memory use and replay table size each minute: `python -m bench.soak`."""

import asyncio
import time

from bench.deployment import deploy_broker
from bench.load import send_requests

MINUTES = 10
CHAINS_PER_SECOND, HOPS_PER_CHAIN = 20, 10


async def main() -> None:
    print("| Minute | Hops | Memory, MB | Replay records |\n|--:|--:|--:|--:|")
    async with deploy_broker(max_asks_per_hour=MINUTES * 60) as deployment:
        alice = await deployment.local_broker.person("alice")
        travel = deployment.create_client("travel")
        hop_count = 0
        started_at = time.monotonic()
        for second in range(1, MINUTES * 60 + 1):
            sources = await deployment.create_first_hops(CHAINS_PER_SECOND) * HOPS_PER_CHAIN
            await send_requests(deployment.port, [travel.build_exchange_request(hop, "booking") for hop in sources])
            hop_count += len(sources)
            chain = await deployment.start_chain(alice)
            approval = await deployment.request_approval(await deployment.create_payments_hop(chain))
            await alice.approve(*await alice.inbox())
            await deployment.redeem(await deployment.poll_approval_token(approval))
            await chain.end()
            if second % 60 == 0:
                with deployment.local_broker.broker.store.database.open_connection() as connection:
                    replay_row_count = connection.exec_driver_sql("SELECT count(*) FROM spent").scalar()
                print(
                    f"| {second // 60} | {hop_count} | {deployment.get_memory_megabytes():.1f} | {replay_row_count} |",
                    flush=True,
                )
            await asyncio.sleep(started_at + second - time.monotonic())


if __name__ == "__main__":
    asyncio.run(main())
