"""The trip example with an approval that is decided after three days, on a moved clock."""

import pytest

import hopseal
from hopseal_trip import booking, payments, travel
from tests.support.a2a_harness import wait_for_notices
from tests.support.signing import decode_header

HOUR, DAY = 3600, 86400


class CountingProcessor(payments.Processor):
    """Records every call, so that the idempotency key cannot hide a second charge."""

    def __init__(self):
        super().__init__()
        self.idempotency_keys = []

    async def charge(self, charge, *, idempotency_key):
        self.idempotency_keys.append(idempotency_key)
        await super().charge(charge, idempotency_key=idempotency_key)


@pytest.mark.broker(
    approval_seconds=7 * DAY, key_rotation_days=1, hop_days=1, agents={"app": {"chain_seconds": 8 * DAY}}
)
async def test_approval_decided_after_three_days_pays_once(
    broker, oauth, provider, alice, advance_clock, purge_expired_rows
):
    async def get_signing_key_id():
        return decode_header((await oauth.create_chain())["lease"])["kid"]

    # Publishes the next key, which replaces the chain's signing key an hour into the pause.
    advance_clock(DAY - HOUR)
    await broker.broker.background_tasks.rotate_keys()

    processor = CountingProcessor()
    await broker.host("travel", travel.create_app(broker.agent("travel"), broker.url("booking")))
    await broker.host("booking", booking.create_app(broker.agent("booking"), broker.url("payments")))
    await broker.host("payments", payments.create_app(broker.agent("payments"), processor))
    chain = await hopseal.Chain.from_provider(broker.agent("app"), broker.url("travel"), provider.issue_token())
    task = await chain.send(broker.url("travel"), "Two nights in Lisbon")
    (notice,) = await wait_for_notices(task)
    saved_chain = chain.save()

    first_key_id = await get_signing_key_id()
    advance_clock(3 * DAY)
    await broker.broker.background_tasks.rotate_keys()
    await purge_expired_rows()
    assert await get_signing_key_id() != first_key_id
    assert processor.idempotency_keys == []

    await alice.sign_in()
    assert await alice.inbox() == [notice.url]
    await alice.approve(notice.url)
    result = await hopseal.Chain.resume(broker.agent("app"), saved_chain).tasks[-1].result()
    assert result.text.endswith("Paid 412.50 EUR to Hotel Lisboa.")
    assert [receipt.id for receipt in result.receipts] == processor.idempotency_keys == [notice.approval_id]
    assert list(result.receipts[0].path) == ["app", "travel", "booking", "payments"]
    assert [receipt.id for receipt in await broker.agent("payments").list_receipts()] == [notice.approval_id]
