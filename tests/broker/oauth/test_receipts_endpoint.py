"""Listing receipts below a token, and a client's own."""

import asyncio
import time

import pytest
from alembic.migration import MigrationContext
from alembic.operations import Operations
from joserfc.jwk import ECKey
from sqlalchemy import delete, event, update

from hopseal_broker.store.approvals import receipts, requests
from hopseal_broker.store.engine import rows
from hopseal_broker.store.migrations.versions import redemption_positions
from hopseal_broker.store.models import Approval, TokenRecord
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.processes import run_broker_command
from tests.support.sample_config import CHARGE
from tests.support.signing import OMIT, decode_claims, decode_header, sign

DAY = 86400
both_databases = pytest.mark.both_databases


async def request_receipts(oauth, agent, **form):
    return await oauth.call(agent, "/receipts", proof=OMIT, **form)


async def list_receipts(oauth, agent, **form):
    page = assert_success(await request_receipts(oauth, agent, **form))
    assert page["more"] is False
    return page["receipts"]


async def redeem_payment(oauth, user, chain):
    return assert_success(await oauth.redeem(await oauth.get_approval_token(user, chain=chain)))["receipt"]


def sign_with_unknown_key(token, **header):
    return sign(ECKey.generate_key(), decode_header(token) | header, decode_claims(token))


@both_databases
async def test_token_lists_only_redemptions_below_it(oauth, alice):
    chain = await oauth.create_chain()
    sibling = {
        "payments": assert_success(await oauth.exchange("booking", chain["booking"], "payments"))["access_token"]
    }
    lease = assert_success(await oauth.take_lease("payments", chain["payments"]))["access_token"]
    first = await redeem_payment(oauth, alice, chain)
    second = await redeem_payment(oauth, alice, sibling)
    third = await redeem_payment(oauth, alice, {"payments": lease})
    await redeem_payment(oauth, alice, await oauth.create_chain())
    await oauth.get_approval_token(alice, chain=chain)

    assert await list_receipts(oauth, "app", token=chain["lease"]) == [first, second, third]
    assert await list_receipts(oauth, "travel", token=chain["booking"]) == [first, second, third]
    assert await list_receipts(oauth, "booking", token=chain["payments"]) == [first, third]
    assert await list_receipts(oauth, "booking", token=sibling["payments"]) == [second]
    assert await list_receipts(oauth, "payments", token=lease) == [third]


@both_databases
async def test_approval_handle_lists_its_receipt_after_the_chain_ends(oauth, alice, advance_clock, purge_expired_rows):
    chain = await oauth.create_chain()
    await redeem_payment(oauth, alice, chain)
    approval = await oauth.create_approval(chain=chain)
    assert await list_receipts(oauth, "payments", token=approval["auth_req_id"]) == []
    await alice.approve(approval["url"])
    approval_token = assert_success(await oauth.poll(approval))["access_token"]
    receipt = assert_success(await oauth.redeem(approval_token))["receipt"]
    advance_clock(DAY)
    await purge_expired_rows()
    for token in (approval["auth_req_id"], approval_token):
        assert await list_receipts(oauth, "payments", token=token) == [receipt]
    advance_clock(30 * DAY)
    await purge_expired_rows()
    assert_oauth_error(
        await request_receipts(oauth, "payments", token=approval["auth_req_id"]), "invalid_grant", "on record"
    )


@both_databases
@pytest.mark.parametrize(("agent", "token_name"), [("app", "lease"), ("booking", "payments")])
async def test_revoke_makes_the_list_final(oauth, alice, agent, token_name):
    chain = await oauth.create_chain()
    receipt = await redeem_payment(oauth, alice, chain)
    approval_token = await oauth.get_approval_token(alice, chain=chain)
    assert await list_receipts(oauth, agent, token=chain[token_name], revoke="false") == [receipt]
    assert (await oauth.introspect("payments", approval_token))["active"]
    for _ in range(2):
        assert await list_receipts(oauth, agent, token=chain[token_name], revoke="true") == [receipt]
    assert_oauth_error(await oauth.redeem(approval_token), "invalid_grant", "cancelled")
    assert_oauth_error(await oauth.request_approval(chain["payments"]), "invalid_request", "revoked")


@both_databases
async def test_redemption_concurrent_with_revoke_is_listed_or_rejected(oauth, alice):
    for _ in range(5):
        chain = await oauth.create_chain()
        approval_token = await oauth.get_approval_token(alice, chain=chain)
        redemption, listed = await asyncio.gather(
            oauth.redeem(approval_token), list_receipts(oauth, "app", token=chain["travel"], revoke="true")
        )
        assert listed == ([redemption.json()["receipt"]] if redemption.is_success else [])


async def test_revoke_cancels_the_approval_of_an_auth_req_id(oauth):
    approval = await oauth.create_approval()
    assert await list_receipts(oauth, "payments", token=approval["auth_req_id"], revoke="true") == []
    assert_oauth_error(await oauth.poll(approval), "invalid_grant", "cancelled")


async def test_token_of_another_agent_is_rejected_and_not_revoked(oauth):
    chain = await oauth.create_chain()
    approval = await oauth.create_approval(chain=chain)
    for agent, token in (("mallory", chain["lease"]), ("payments", chain["payments"])):
        assert_oauth_error(
            await request_receipts(oauth, agent, token=token, revoke="true"), "unauthorized_client", "issued to"
        )
    response = await request_receipts(oauth, "mallory", token=approval["auth_req_id"], revoke="true")
    assert_oauth_error(response, "invalid_grant", "not an auth_req_id on record")
    assert_oauth_error(await oauth.poll(approval), "authorization_pending", "not answered")


@both_databases
async def test_unverifiable_token_is_an_error(oauth, advance_clock):
    advance_clock(2)
    chain = await oauth.create_chain()
    notice = (await oauth.create_approval(chain=chain))["notice"]
    assert_success(await oauth.revoke("app", chain["lease"]))
    for token, expected_message in (
        ("unknown", "not an auth_req_id"),
        ("not.a.jwt", "well-formed"),
        (notice, "does not have typ"),
        (sign_with_unknown_key(chain["lease"]), "signature"),
        (sign_with_unknown_key(chain["lease"], kid="unknown"), "unknown key"),
    ):
        assert_oauth_error(await request_receipts(oauth, "app", token=token), "invalid_grant", expected_message)


@both_databases
@pytest.mark.parametrize("revoke", ["true", "false"])
async def test_token_without_a_record_is_an_error(oauth, broker, revoke):
    hop = (await oauth.create_chain())["travel"]
    await broker.broker.store.write(lambda connection: connection.execute(delete(TokenRecord)))
    assert_oauth_error(await request_receipts(oauth, "app", token=hop, revoke=revoke), "invalid_grant", "no record")


@pytest.mark.broker(key_rotation_days=1)
async def test_token_signed_by_a_retired_key_is_accepted(oauth, broker, alice, advance_clock):
    chain = await oauth.create_chain()
    receipt = await redeem_payment(oauth, alice, chain)
    for seconds in (DAY, 31 * DAY):
        advance_clock(seconds)
        await broker.broker.background_tasks.rotate_keys()
    assert decode_header(chain["travel"])["kid"] not in broker.broker.keys.version
    assert await list_receipts(oauth, "app", token=chain["travel"], revoke="true") == [receipt]
    assert_oauth_error(
        await request_receipts(oauth, "app", token=sign_with_unknown_key(chain["travel"])), "invalid_grant", "signature"
    )


@both_databases
async def test_token_signed_by_a_withdrawn_key_is_matched_to_its_record(oauth, broker, alice):
    chain, feed = await oauth.create_chain(), await oauth.read_feed("mallory")
    receipt = await redeem_payment(oauth, alice, chain)
    await run_broker_command(broker, "key", "rotate", "--now")
    await oauth.read_feed("mallory", cursor=feed["cursor"], keys=feed["keys"], wait=30)
    for agent, token in (("app", chain["lease"]), ("booking", chain["payments"])):
        (listed,) = await list_receipts(oauth, agent, token=token, revoke="true")
        assert (decode_claims(listed), decode_header(listed)["kid"]) == (
            decode_claims(receipt),
            broker.broker.keys.version,
        )
    assert_oauth_error(
        await request_receipts(oauth, "payments", token=chain["payments"]), "invalid_grant", "unknown key"
    )


@both_databases
@pytest.mark.broker(agents={"booking": {"may_ask": {"payment": CHARGE}}})
async def test_own_redemptions_are_filtered_by_since(oauth, alice, advance_clock):
    chain = await oauth.create_chain()
    first = await redeem_payment(oauth, alice, chain)
    advance_clock(10)
    second = await redeem_payment(oauth, alice, chain)
    redeemed_at = decode_claims(second)["iat"]
    assert await list_receipts(oauth, "payments") == [first, second]
    assert await list_receipts(oauth, "payments", since=redeemed_at) == [second]
    assert await list_receipts(oauth, "payments", since=redeemed_at + 1) == []
    assert await list_receipts(oauth, "payments", since="9" * 12, cursor="9" * 18) == []
    assert await list_receipts(oauth, "booking") == []


@both_databases
async def test_cursor_returns_a_later_commit_with_an_earlier_timestamp(oauth, alice, advance_clock):
    chain = await oauth.create_chain()
    older_approval_token = await oauth.get_approval_token(alice, chain=chain)
    advance_clock(5)
    await redeem_payment(oauth, alice, chain)
    cursor = assert_success(await request_receipts(oauth, "payments"))["cursor"]
    advance_clock(-5)
    receipt = assert_success(await oauth.redeem(older_approval_token))["receipt"]
    page = assert_success(await request_receipts(oauth, "payments", cursor=cursor))
    assert page["receipts"] == [receipt]
    assert assert_success(await request_receipts(oauth, "payments", cursor=page["cursor"])) == page | {"receipts": []}


@both_databases
@pytest.mark.parametrize("agent", ["payments", "app"], ids=["own", "below a token"])
async def test_pages_hold_each_receipt_once(oauth, broker, alice, agent):
    chain = await oauth.create_chain()
    first = await redeem_payment(oauth, alice, chain)
    copies = [f"receipt-{index}" for index in range(2 * receipts.PAGE_SIZE - 1)]

    def insert_copies(connection):
        original = rows.get_column_values(requests.get_approval(connection, decode_claims(first)["approval_id"]))
        for receipt in copies:
            position = receipts.get_next_position(connection, now=original["redeemed_at"])
            changes = {"id": receipt, "receipt": receipt, "redemption_position": position}
            rows.insert_row(connection, Approval(**original | changes))

    await broker.broker.store.write(insert_copies)
    form = {"token": chain["lease"]} if agent == "app" else {}
    first_page = assert_success(await request_receipts(oauth, agent, **form))
    assert (len(first_page["receipts"]), first_page["more"]) == (100, True)
    second_page = await list_receipts(oauth, agent, cursor=first_page["cursor"], **form)
    assert first_page["receipts"] + second_page == [first, *copies]


@both_databases
async def test_redemption_by_a_broker_of_the_previous_release_is_listed(oauth, broker, alice):
    chain = await oauth.create_chain()
    receipt = await redeem_payment(oauth, alice, chain)
    clear_position = update(Approval).values(redemption_position=None)
    await broker.broker.store.write(lambda connection: connection.execute(clear_position))
    assert await list_receipts(oauth, "app", token=chain["travel"]) == [receipt]


@both_databases
async def test_migration_orders_existing_redemptions(oauth, broker, alice):
    chain = await oauth.create_chain()
    expected = [await redeem_payment(oauth, alice, chain) for _ in range(3)]
    approval_token = await oauth.get_approval_token(alice, chain=chain)
    with broker.broker.store.database.begin_transaction() as connection:
        connection.execute(update(Approval).filter_by(state="redeemed").values(redeemed_at=int(time.time())))
        for statement in (
            "DROP INDEX ix_approvals_redemption_position",
            "DROP INDEX ix_approvals_asker_redemptions",
            "ALTER TABLE approvals DROP COLUMN redemption_position",
        ):
            connection.exec_driver_sql(statement)
        with Operations.context(MigrationContext.configure(connection)):
            redemption_positions.upgrade()
    expected.append(assert_success(await oauth.redeem(approval_token))["receipt"])
    assert await list_receipts(oauth, "payments") == expected


async def test_queries_use_indexes(broker):
    plans = []

    def record_plan(connection, cursor, statement, parameters, context, executemany):
        plans.append(" ".join(row[-1] for row in cursor.execute(f"EXPLAIN QUERY PLAN {statement}", parameters)))

    with broker.broker.store.database.open_connection() as connection:
        event.listen(connection, "before_cursor_execute", record_plan)
        receipts.list_below_token(connection, "token", after=0)
        receipts.list_for_asker(connection, "payments", since=0, after=0)
    assert "ix_approvals_chain (chain_id=? AND state=?)" in plans[-2]
    assert "ix_approvals_asker_redemptions (asker=? AND redemption_position>?)" in plans[-1]
    assert not any("SCAN receipt_gaps" in plan for plan in plans)


@pytest.mark.parametrize(
    ("form", "expected_message"),
    [
        ({"cursor": "next"}, "cursor must be"),
        ({"cursor": "9" * 19}, "cursor must be"),
        ({"since": "-1"}, "since must be"),
        ({"since": "9" * 13}, "since must be"),
        ({"since": "0", "token": "any"}, "cannot be combined"),
        ({"revoke": "yes", "token": "any"}, "true or false"),
        ({"revoke": "true"}, "requires the token"),
    ],
)
async def test_invalid_parameter_is_rejected(oauth, form, expected_message):
    assert_oauth_error(await request_receipts(oauth, "payments", **form), "invalid_request", expected_message)


async def test_disabled_agent_is_rejected(oauth, broker):
    await run_broker_command(broker, "agent", "disable", "payments")
    assert_oauth_error(await request_receipts(oauth, "payments"), "invalid_client", "disabled", 401)
