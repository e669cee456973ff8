"""Checks the invariants in payment_invariants.py on whole payments, while agents and brokers are killed.

For a long run, with FAULT_KILLS kills in each variant:
FAULT_KILLS=250 FAULT_SEED=7 pytest tests/fault_injection/test_payments.py -k exactly_once -rP --show-capture=stdout
FAULT_WORKERS=2 gives each agent two workers. The seed fixes the order of kills and each client's random choices, but
not how they interleave.
"""

import os
import signal
import sys

import pytest

from tests.fault_injection import sdk_mutations
from tests.fault_injection.event_log import Phase
from tests.fault_injection.payment_deployment import PaymentDeployment

KILL_COUNT = int(os.environ.get("FAULT_KILLS", "4"))
CLIENT_COUNT = min(KILL_COUNT + 1, 10)
SEED = os.environ.get("FAULT_SEED", "1")
WORKER_COUNT = int(os.environ.get("FAULT_WORKERS", "1"))

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the processes share ports by Linux's rules"),
    pytest.mark.broker(max_asks_per_hour=1_000_000),
]


@pytest.fixture
def deployment(broker, provider, alice, replicas, tmp_path):
    return PaymentDeployment(broker, provider, alice, replicas, tmp_path, SEED)


@pytest.mark.both_databases
@pytest.mark.timeout(300 + 15 * KILL_COUNT)
async def test_each_approved_order_is_charged_exactly_once_under_kills(deployment, cluster):
    deployment.configure_agents(cluster=cluster, worker_count=WORKER_COUNT)
    async with deployment.run_load(client_count=CLIENT_COUNT):
        await deployment.injector.run_kills(KILL_COUNT)
    print(deployment.format_report())
    assert deployment.find_violations() == {}
    assert any(order.outcome == "completed" and order.kill_counts for order in deployment.orders)


@pytest.mark.parametrize(
    ("mutation", "agent_name", "phase", "expected_kind"),
    [
        (sdk_mutations.use_new_idempotency_key_on_resume, "payments", Phase.BEFORE_CHARGE, "unpaid order"),
        (sdk_mutations.send_new_message_on_resume, "booking", Phase.AFTER_DELEGATION, "double charge"),
    ],
    ids=["new idempotency key", "new message"],
)
async def test_checker_detects_sdk_mutation(deployment, mutation, agent_name, phase, expected_kind):
    deployment.configure_agents(mutations=[mutation])
    injector = deployment.injector
    # The phase may end just before the signal, or the app may cancel that order, so repeat until it is detected.
    for _ in range(10):
        async with deployment.run_load(client_count=2):
            await injector.perform_kills([injector.plan_kill(agent_name, phase, signal.SIGKILL)])
        if expected_kind in deployment.find_violations():
            break
    print(deployment.format_report())
    assert expected_kind in deployment.find_violations()
