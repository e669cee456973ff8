"""Checks a request history and the database against the broker's invariants, without using the broker's rules.

An approval is redeemed at most once, a budget is never exceeded, nothing succeeds after its revocation, and every
acknowledged operation is recorded.
"""

import time
from collections import Counter, defaultdict
from decimal import Decimal
from math import inf

from sqlalchemy import select

from hopseal_broker.store.models import Approval, Chain, Revocation, TokenRecord
from tests.support.signing import decode_claims


def read_records(connection):
    """Returns each table's rows, keyed by ID."""
    keys = {Chain: "id", TokenRecord: "id", Approval: "id", Revocation: "target"}
    return {
        table: {getattr(row, key): row for row in connection.execute(select(table.__table__))}
        for table, key in keys.items()
    }


def find_violations(history, records):
    checks = {
        "double redemption": _find_double_redemptions(history),
        "double approval": _find_double_approvals(history),
        "budget overrun": _find_budget_overruns(history, records),
        "use after revocation": _find_uses_after_revocation(history),
        "missing record": _find_missing_records(history, records),
        "server error": history.server_errors,
    }
    violations = {kind: list(cases) for kind, cases in checks.items()}
    return {kind: cases for kind, cases in violations.items() if cases}


def _get_approval_id(request):
    return decode_claims(request.body["notice"])["approval_id"]


def _find_double_redemptions(history):
    accepted_keys, rejected_keys, receipts = defaultdict(set), defaultdict(set), defaultdict(set)
    for call in history.calls:
        if "receipt" in call.body:
            keys = accepted_keys if call.status == 200 else rejected_keys
            keys[call.lineage[-1]].add(call.key)
            receipts[call.lineage[-1]].add(call.body["receipt"])
    for approval, distinct_receipts in receipts.items():
        accepted, rejected = accepted_keys[approval], rejected_keys[approval]
        if len(distinct_receipts) > 1 or len(accepted) > 1 or accepted & rejected:
            yield f"{approval} has {len(distinct_receipts)} receipts, accepted {accepted}, rejected {rejected}"


def _find_double_approvals(history):
    approvals = defaultdict(set)
    for request in history.list_acknowledged("request_approval"):
        approvals[request.lineage[0], request.key].add(_get_approval_id(request))
    return (f"{request} created {approval_ids}" for request, approval_ids in approvals.items() if len(approval_ids) > 1)


def _find_budget_overruns(history, records):
    budgets = {
        decode_claims(call.body["access_token"])["txn"]: call.amount for call in history.list_acknowledged("start")
    }
    # No reserved amount can be released before the first revocation attempt in the chain.
    first_release_at = {}
    for call in history.calls:
        if call.operation in ("revoke", "cancel"):
            first_release_at.setdefault(call.lineage[0], call.sent_at)
    requests = [
        request
        for request in history.list_acknowledged("request_approval")
        if request.responded_at < first_release_at.get(request.lineage[0], inf)
    ]
    views = {
        "reserved": {_get_approval_id(request): (request.lineage[0], request.amount) for request in requests},
        "redeemed": {call.lineage[-1]: (call.lineage[0], call.amount) for call in history.list_acknowledged("redeem")},
        "on record": {
            row.id: (row.chain_id, row.minor_units)
            for row in records[Approval].values()
            if row.state == "redeemed" or (row.state in ("pending", "approved") and row.expires_at > time.time())
        },
    }
    for view, approvals in views.items():
        totals = Counter()
        for chain, amount in approvals.values():
            totals[chain] += amount
        yield from (f"{chain} has {total} {view}" for chain, total in totals.items() if total > budgets[chain])


def _find_uses_after_revocation(history):
    revoked_at, first_attempt_at = {}, {}
    for call in history.list_acknowledged("revoke", "cancel"):
        revoked_at[call.lineage[-1]] = min(call.responded_at, revoked_at.get(call.lineage[-1], inf))
    for call in history.calls:
        if call.operation == "redeem":
            first_attempt_at.setdefault((call.lineage[-1], call.key), call.sent_at)
    for call in history.list_acknowledged("hop", "lease", "request_approval", "approve", "poll", "redeem"):
        # A retry may fetch the receipt of a redemption that committed before the revocation.
        started_at = first_attempt_at[call.lineage[-1], call.key] if call.operation == "redeem" else call.sent_at
        if revoked_ids := [
            ancestor_id for ancestor_id in call.lineage if revoked_at.get(ancestor_id, inf) < started_at
        ]:
            yield f"a {call.operation} at {call.sent_at} succeeded after {revoked_ids} was revoked"


def _find_missing_records(history, records):
    for call in history.calls:
        if (call.status == 200 or "receipt" in call.body) and not _is_recorded(call, records):
            yield f"the {call.operation} at {call.sent_at}, under {call.lineage}"


def _is_recorded(call, records):
    if call.operation == "start":
        hop, lease = (decode_claims(call.body[name]) for name in ("access_token", "refresh_token"))
        chain = records[Chain].get(hop["txn"])
        has_budget = chain and chain.budget and Decimal(chain.budget["amount"]) * 100 == call.amount
        return has_budget and {hop["jti"], lease["jti"]} <= records[TokenRecord].keys()
    if call.operation in ("hop", "lease"):
        token = records[TokenRecord].get(decode_claims(call.body["access_token"])["jti"])
        return token and set(call.lineage) <= set(token.lineage.split())
    if call.operation == "revoke":
        return call.lineage[-1] in records[Revocation]
    approval_id = _get_approval_id(call) if call.operation == "request_approval" else call.lineage[-1]
    approval = records[Approval].get(approval_id)
    if not approval:
        return False
    if call.operation == "request_approval":
        return approval.minor_units == call.amount
    if call.operation == "cancel":
        return approval.state in ("cancelled", "redeemed")
    if call.operation == "redeem":
        has_key = (approval.idempotency_key == call.key) == (call.status == 200)
        return has_key and (approval.state, approval.receipt) == ("redeemed", call.body["receipt"])
    return bool(approval.assertion)
