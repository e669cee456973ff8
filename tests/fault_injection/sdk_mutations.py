"""Plausible bugs, patched into the SDK in each agent's process, to test the checker in payment_invariants.py.

Neither is observable unless an execution is interrupted.
"""

import secrets
from unittest.mock import patch

from hopseal.server.operation_log import ApprovalRecord, DelegationRecord, OperationLog


def use_new_idempotency_key_on_resume():
    claim_record = OperationLog.claim_record

    def claim_and_replace_key(log, record_class, call_digest):
        record = claim_record(log, record_class, call_digest)
        if isinstance(record, ApprovalRecord):
            record.receipt_id = ""
            record.progress.idempotency_key = secrets.token_urlsafe(16)
        return record

    patch.object(OperationLog, "claim_record", claim_and_replace_key).start()


def send_new_message_on_resume():
    claim_record = OperationLog.claim_record

    def claim_only_approvals(log, record_class, call_digest):
        return None if record_class is DelegationRecord else claim_record(log, record_class, call_digest)

    patch.object(OperationLog, "claim_record", claim_only_approvals).start()
