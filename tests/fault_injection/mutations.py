"""Plausible bugs, patched into a replica before it starts, to test the invariant checker.

None is observable in a single payment on one healthy broker. `MUTATIONS` is keyed by the violation that each causes.
"""

import contextlib
from unittest.mock import patch

from sqlalchemy import func, select

from hopseal_broker.rules.approvals import REACHED_FROM, ApprovalState
from hopseal_broker.store import Store
from hopseal_broker.store.approvals import budgets
from hopseal_broker.store.engine.database import DatabaseUnavailable
from hopseal_broker.store.models import Approval
from hopseal_broker.store.oauth import revocations


def allow_repeated_redemption():
    REACHED_FROM[ApprovalState.REDEEMED] = (ApprovalState.APPROVED, ApprovalState.REDEEMED)


def count_only_redeemed_amounts():
    def sum_redeemed_units(connection, chain_id, **_):
        total = select(func.sum(Approval.minor_units)).filter_by(chain_id=chain_id, state=ApprovalState.REDEEMED)
        return connection.scalar(total) or 0

    patch.object(budgets, "sum_committed_units", sum_redeemed_units).start()


def use_process_local_revocations():
    revoked_ids, revoke = set(), revocations.revoke

    def revoke_and_cache(connection, target, **details):
        revoked_ids.add(target)
        return revoke(connection, target, **details)

    patch.object(revocations, "revoke", revoke_and_cache).start()
    patch.object(revocations, "find_revoked_ids", lambda _, targets: revoked_ids.intersection(targets)).start()


def respond_despite_failed_commit():
    record = Store.record

    async def record_ignoring_failure(store, entry, transaction_function):
        with contextlib.suppress(() if transaction_function else DatabaseUnavailable):
            return await record(store, entry, transaction_function)

    patch.object(Store, "record", record_ignoring_failure).start()


MUTATIONS = {
    "double redemption": allow_repeated_redemption,
    "budget overrun": count_only_redeemed_amounts,
    "use after revocation": use_process_local_revocations,
    "missing record": respond_despite_failed_commit,
}
