"""Each check in payment_invariants.py reports a history that violates it, and only such a history."""

from types import SimpleNamespace

import pytest

from tests.fault_injection.event_log import ChargeAttempt
from tests.fault_injection.order_clients import Order
from tests.fault_injection.payment_invariants import find_violations

CANCELLED = {"outcome": "cancelled by the app", "cancel_acknowledged_at": 1}
UNREPORTED = {"reported_receipt_ids": set()}


@pytest.mark.parametrize(
    ("order_fields", "approval_count", "charge_count", "expected_kinds"),
    [
        ({}, 1, 1, set()),
        (CANCELLED, 1, 1, set()),
        (CANCELLED, 1, 0, set()),
        ({"decision": "deny", "outcome": "denied"}, 1, 0, set()),
        (UNREPORTED | {"is_outcome_known": False}, 1, 1, set()),
        ({}, 2, 1, {"double approval"}),
        ({}, 2, 2, {"double approval", "double charge"}),
        ({}, 1, 0, {"unpaid order"}),
        ({"outcome": "timed out"}, 1, 1, {"incomplete order"}),
        ({"result_text": "other"}, 1, 1, {"wrong result"}),
        ({"amount": "2.00"}, 1, 1, {"receipt for other details"}),
        ({"decision": "deny", "outcome": "denied"}, 1, 1, {"charge despite denial"}),
        ({"decision": "deny", "outcome": "timed out"}, 1, 0, {"unreported denial"}),
        (UNREPORTED, 1, 1, {"unreported charge"}),
        ({"chain_receipts": {}}, 1, 1, {"unreported charge"}),
        (CANCELLED | UNREPORTED | {"is_outcome_known": False}, 1, 1, {"charge missing from the cancel's receipts"}),
    ],
)
def test_checker_reports_expected_violations(order_fields, approval_count, charge_count, expected_kinds):
    approval_ids = [f"approval-{index}" for index in range(approval_count)]
    receipt = SimpleNamespace(amount="1.00", details=SimpleNamespace(description="order"))
    paid_order_fields = {
        "id": "order",
        "amount": "1.00",
        "decision": "approve",
        "chains": [SimpleNamespace(id="chain")],
        "outcome": "completed",
        "result_text": approval_ids[0],
        "is_outcome_known": True,
        "reported_receipt_ids": set(approval_ids),
        "chain_receipts": dict.fromkeys(approval_ids, receipt),
    }
    approvals = [SimpleNamespace(id=approval_id, chain_id="chain", state="redeemed") for approval_id in approval_ids]
    charges = [ChargeAttempt("order", approval_id, "1.00", 2) for approval_id in approval_ids[:charge_count]]
    assert set(find_violations([Order(**paid_order_fields | order_fields)], charges, approvals)) == expected_kinds
