"""Checks the invariants in invariants.py on two replicas, under load and injected faults.

For a long run:
FAULT_KILLS=100 FAULT_SEED=7 pytest tests/fault_injection/test_history.py -k invariants -rP --show-capture=stdout
The seed fixes the order of faults and each client's random choices, but not how they interleave.
"""

import asyncio
import contextlib
import os
import sys
from random import Random

import pytest

from hopseal_broker.store.engine.database import Database
from hopseal_broker.testing import Person
from tests.fault_injection import invariants
from tests.fault_injection.clients import Client
from tests.fault_injection.injectors import FaultInjector
from tests.fault_injection.load_balancer import BalancedOAuthClient, LoadBalancer
from tests.fault_injection.mutations import MUTATIONS
from tests.fault_injection.request_history import History
from tests.support.postgres import create_standby
from tests.support.sample_config import PAYMENT

KILL_COUNT = int(os.environ.get("FAULT_KILLS", "4"))
SEED = os.environ.get("FAULT_SEED", "1")
CLIENT_COUNT = 8
MINIMUM_COUNTS = {
    "redeem 200": 8 * KILL_COUNT,
    "redeem 409": KILL_COUNT,
    "lease 200": KILL_COUNT,
    "revoke 200": KILL_COUNT,
    "cancel 200": 1,
    "revoked": KILL_COUNT,
    "over_budget": KILL_COUNT,
    "dropped responses": KILL_COUNT,
    "disconnects": 1,
}

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the file size of a running process"),
    pytest.mark.broker(max_asks_per_hour=1_000_000, hop_seconds=300),
]


@pytest.fixture
def history():
    return History()


@pytest.fixture
def injector(replicas, cluster, database, history):
    return FaultInjector(replicas, cluster, database, history, Random(f"{SEED} faults"))


@pytest.fixture
def run_load(broker, provider, alice, replicas, history):
    """A context manager that runs clients while only the replicas have the database open.

    On exit, each client finishes its current chain.
    """

    @contextlib.asynccontextmanager
    async def run_clients():
        load_balancer, stop = LoadBalancer(replicas, history, Random(f"{SEED} network")), asyncio.Event()
        user = Person(broker.issuer, alice.passkey, transport=load_balancer)
        user.http.cookies = alice.http.cookies
        async with broker.stopped(), user, BalancedOAuthClient(broker, provider, load_balancer) as oauth:
            await asyncio.gather(*(replica.start() for replica in replicas))
            async with asyncio.TaskGroup() as clients:
                for index in range(CLIENT_COUNT):
                    clients.create_task(Client(oauth, user, history, Random(f"{SEED} client {index}")).run(stop))
                yield
                stop.set()
            for replica in replicas:
                replica.kill()  # The invariants must not depend on a graceful shutdown.

    return run_clients


def find_violations(history, broker):
    database = Database.open(broker.config.database, broker.config.directory)
    with database.open_connection() as connection:
        records = invariants.read_records(connection)
    database.engine.dispose()
    return invariants.find_violations(history, records)


@pytest.mark.both_databases
@pytest.mark.timeout(120 + 15 * KILL_COUNT)
async def test_redemption_budget_and_revocation_invariants_hold_under_faults(run_load, injector, history, broker):
    async with run_load():
        while history.counts["kills"] < KILL_COUNT:
            await injector.run_round()
        await history.wait_for_increase("redeem 200", 5)
        for name, count in MINIMUM_COUNTS.items():
            await history.wait_for_count(name, count)
    redeemed = {call.lineage[-1] for call in history.list_acknowledged("redeem")}
    print(f"Seed {SEED}: {len(history.calls)} calls, {len(redeemed)} redeemed,", dict(sorted(history.counts.items())))
    assert find_violations(history, broker) == {}
    assert len(redeemed) >= 2 * KILL_COUNT
    assert history.counts["503"] >= 2 * KILL_COUNT
    assert history.counts["aborted by a kill"] > 0


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
async def test_failover_to_lagging_standby_repeats_no_redemption(
    run_load, injector, history, alice, replicas, cluster, oauth
):
    token = await oauth.get_approval_token(alice)  # Redeemable on the standby, whatever is in flight during the copy.
    with contextlib.ExitStack() as stack:
        async with run_load():
            await history.wait_for_increase("redeem 200", 2)
            standby = await asyncio.to_thread(stack.enter_context, create_standby(cluster))
            assert (await oauth.redeem(token, at=replicas[0].at)).status_code == 200
            await injector.reload_config()
        await asyncio.gather(*(replica.start() for replica in replicas))
        await asyncio.to_thread(cluster.stop)
        await asyncio.to_thread(cluster.replace_with, standby)
    await asyncio.gather(*(replica.wait_until_ready() for replica in replicas))
    tokens = {call.lineage[-1]: call.body["access_token"] for call in history.list_acknowledged("poll")}
    redemptions = [(token, PAYMENT)] + [
        (tokens[call.lineage[-1]], PAYMENT | {"amount": f"{call.amount / 100:.2f}"})
        for call in history.list_acknowledged("redeem")
    ]
    for token, details in redemptions:
        for replica in replicas:
            while (response := await oauth.redeem(token, details, "after-failover", at=replica.at)).status_code == 503:
                await replica.wait_until_ready()
            assert response.json().get("error") in ("invalid_grant", "already_redeemed"), response.text


async def test_invariant_checker_detects_each_mutation(run_load, injector, history, broker, replicas):
    def list_undetected_mutations():
        violations = find_violations(history, broker)
        # A double redemption also overwrites a receipt. Count only lost hops, which the failed commit causes.
        violations["missing record"] = [
            case for case in violations.get("missing record", ()) if case.startswith("the hop")
        ]
        return [kind for kind in MUTATIONS if not violations.get(kind)]

    for replica in replicas:
        replica.mutations = list(MUTATIONS.values())
    async with run_load():
        # Each mutation needs a race or a fault to be observable, so repeat until all are detected.
        for _ in range(30):
            await history.wait_for_increase("redeem 200", 15)
            await injector.fail_writes()
            if not list_undetected_mutations():
                break
    assert list_undetected_mutations() == []
