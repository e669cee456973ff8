"""Checks what the app was told against the processor's charges and the broker's approvals."""

from collections import defaultdict


def find_violations(orders, charges, approvals):
    """Returns the violations' descriptions, by kind. `approvals` are the rows of the broker's table."""
    charges_by_order, approvals_by_chain, violations = defaultdict(list), defaultdict(list), defaultdict(list)
    for charge in charges:
        charges_by_order[charge.order_id].append(charge)
    for approval in approvals:
        approvals_by_chain[approval.chain_id].append(f"{approval.id} {approval.state}")
    for order in orders:
        order_charges = charges_by_order[order.id]
        order_approvals = [approval for chain in order.chains for approval in approvals_by_chain[chain.id]]
        for kind in _check_order(order, order_charges, order_approvals):
            violations[kind].append(
                f"{order.id} in chains {[chain.id for chain in order.chains]}: decision={order.decision}, "
                f"outcome={order.outcome}, charges={[charge.idempotency_key for charge in order_charges]}, "
                f"approvals={order_approvals}, reported receipts={sorted(order.reported_receipt_ids)}"
            )
    return dict(violations)


def _check_order(order, charges, approvals):
    if len(charges) > 1:
        yield "double charge"
    if len(approvals) > 1:
        yield "double approval"
    if charges and order.decision == "deny":
        yield "charge despite denial"
    for charge in charges:
        yield from _check_charge(order, charge)
    if order.cancel_acknowledged_at is not None:
        return
    if order.decision == "deny":
        if order.outcome != "denied":
            yield "unreported denial"
    elif not charges:
        yield "unpaid order"
    elif order.outcome != "completed":
        yield "incomplete order"
    elif order.result_text not in [charge.idempotency_key for charge in charges]:
        yield "wrong result"


def _check_charge(order, charge):
    receipt = order.chain_receipts.get(charge.idempotency_key)
    is_reported = charge.idempotency_key in order.reported_receipt_ids
    # The SDK may omit a receipt only while it tells the app that the outcome is unknown.
    if receipt is None or (order.is_outcome_known and not is_reported):
        yield "unreported charge"
    if order.cancel_acknowledged_at is not None and not is_reported:
        yield "charge missing from the cancel's receipts"
    if receipt and (receipt.details.description, receipt.amount, charge.amount) != (order.id, *[order.amount] * 2):
        yield "receipt for other details"
