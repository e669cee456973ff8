import pytest
from sqlalchemy import select, update

from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import AuditEntry, Passkey
from hopseal_broker.store.users import passkeys
from hopseal_broker.testing.passkey import SoftwarePasskey
from tests.broker.pages.support import expect_rejection


async def register_passkey(broker, user, *, backup_eligible, is_format_1):
    passkey = SoftwarePasskey(sign_count=5, backup_eligible=backup_eligible)
    await user.add_passkey(passkey)
    user.passkey = passkey
    if is_format_1:
        clear_flags = update(Passkey).values(backup_eligible=None)
        await broker.broker.store.write(lambda connection: connection.execute(clear_flags).rowcount)


@pytest.mark.both_databases
@pytest.mark.parametrize("is_format_1", [False, True])
async def test_synced_passkey_counter_regression_is_accepted_and_audited(broker, alice, is_format_1):
    await register_passkey(broker, alice, backup_eligible=True, is_format_1=is_format_1)
    alice.passkey.sign_count = 0
    await alice.sign_in()
    query = select(rows.get_table(AuditEntry)).filter_by(event=passkeys.COUNTER_REGRESSION_EVENT)
    (entry,) = await broker.broker.store.read(rows.fetch_rows, AuditEntry, query)
    assert (entry.facts["previous_count"], entry.facts["sign_count"]) == (5, 0)


@pytest.mark.parametrize(("is_format_1", "claims_eligibility"), [(False, False), (False, True), (True, False)])
async def test_device_bound_counter_regression_is_rejected(broker, alice, is_format_1, claims_eligibility):
    await register_passkey(broker, alice, backup_eligible=False, is_format_1=is_format_1)
    alice.passkey.sign_count, alice.passkey.backup_eligible = 0, claims_eligibility
    with expect_rejection("passkey_refused", "counter did not rise"):
        await alice.sign_in()
