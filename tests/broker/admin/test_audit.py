"""The audit log: its events, filters and retention."""

import asyncio
import json
import time

import pytest

from hopseal_broker.observability import error_recorder
from hopseal_broker.store.audit import query
from hopseal_broker.store.maintenance import retention
from tests.broker.store.test_store import run_sql
from tests.support.oauth_client import assert_success
from tests.support.polling import wait_until
from tests.support.processes import run_broker_command
from tests.support.sample_config import PAYMENT
from tests.support.signing import decode_claims


def list_events(broker, newest_first=False, **filters):
    return list(
        query.iterate_events(broker.broker.store.database, query.AuditFilter(**filters), newest_first=newest_first)
    )


async def list_error_events(broker):
    return [event for event in list_events(broker) if event["event"] == "refused"]


@pytest.fixture
async def paid_chain(oauth, alice):
    """A chain whose payment was redeemed for less than the approved maximum."""
    chain = await oauth.create_chain()
    token = await oauth.get_approval_token(alice, PAYMENT | {"up_to": True}, chain=chain)
    assert_success(await oauth.redeem(token, PAYMENT | {"amount": "300.00"}))
    return chain | {"id": decode_claims(token)["txn"]}


@pytest.mark.both_databases
async def test_audit_log_records_each_event_of_a_payment(oauth, broker, paid_chain):
    await oauth.create_chain(oauth.provider.issue_token("bob"))
    await oauth.exchange("travel", paid_chain["travel"], "nobody\x1b[2J")
    await wait_until(lambda: list_error_events(broker))
    await run_broker_command(broker, "chain", "revoke", paid_chain["id"])
    result = await run_broker_command(broker, "audit", "--chain", paid_chain["id"], "--since", "1h", "--json")
    events = [json.loads(line) for line in result.stdout.splitlines()]
    expected_names = "started lease hop hop hop asked approved redeemed"
    assert [event["event"] for event in events[:8]] == expected_names.split()
    assert {event["event"] for event in events[8:]} == {"refused", "revoked", "operator"}
    assert {event["principal"] for event in events} == {"corp|alice"}
    by_name = {event["event"]: event for event in events}
    assert (by_name["redeemed"]["details"]["amount"], by_name["asked"]["details"]["amount"]) == ("300.00", "412.50")
    assert by_name["redeemed"]["path"] == ["app", "travel", "booking", "payments"]
    assert by_name["approved"]["passkey"] == decode_claims(by_name["redeemed"]["receipt"])["assertion"]["credential_id"]
    assert (by_name["refused"]["agent"], by_name["refused"]["error"]) == ("travel", "invalid_target")
    assert by_name["operator"]["action"] == "chain revoke"
    table = (await run_broker_command(broker, "audit", "--user", "corp|alice", "--limit", "5")).stdout
    assert "300.00 EUR to 'Hotel Lisboa'" in table
    assert len(table.splitlines()) == 6
    assert "\x1b" not in table


@pytest.mark.both_databases
async def test_filters_and_pagination(oauth, broker, paid_chain, advance_clock, monkeypatch):
    advance_clock(10)
    boundary_time = int(time.time())
    bob_tokens = assert_success(await oauth.start(oauth.provider.issue_token("bob")))
    assert_success(await oauth.revoke("app", bob_tokens["refresh_token"]))
    all_events = list_events(broker)
    monkeypatch.setattr(query, "PAGE", 1)
    assert list_events(broker) == all_events == list_events(broker, newest_first=True)[::-1]
    assert list_events(broker, until=boundary_time) == list_events(broker, principal="corp|alice") == all_events[:8]
    assert list_events(broker, since=boundary_time) == list_events(broker, principal="corp|bob") == all_events[8:]
    assert [event["event"] for event in list_events(broker, agent="payments")] == [
        "hop",
        "asked",
        "approved",
        "redeemed",
    ]
    assert list_events(broker, agent="app") == all_events
    assert list_events(broker, agent="pay") == []


async def test_secret_in_a_wrong_parameter_is_not_echoed_or_logged(oauth, broker):
    for target in ("https://user:s3cret@example.com/", "https://example.com/?key=s3cret", "s3cret" * 8):
        assert "s3cret" not in (await oauth.start(target=target)).text
    await wait_until(lambda: list_error_events(broker))
    assert "s3cret" not in str(list_events(broker))


async def test_invalid_time_or_missing_database_is_rejected(broker, monkeypatch):
    monkeypatch.setenv("HOPSEAL_DATABASE", "sqlite:///misspelt.db")
    assert "There is no database" in (await run_broker_command(broker, "audit", status=1)).stderr
    assert "an age such as 12h" in (await run_broker_command(broker, "audit", "--since", "yesterday", status=2)).stderr


async def test_excess_anonymous_errors_are_counted_without_dropping_agent_errors(oauth, broker, monkeypatch):
    monkeypatch.setattr(error_recorder, "MAX_ENTRIES_PER_SECOND", 0.05)
    await asyncio.gather(*(oauth.post(broker.config.url("/token")) for _ in range(20)))
    await oauth.start(target="nobody")
    async with broker.stopped():
        pass
    summaries = [
        (event["agent"], event.get("error"), event.get("omitted")) for event in await list_error_events(broker)
    ]
    assert sorted(summaries, key=str) == [
        ("app", "invalid_target", None),
        (None, "invalid_request", 15),
        *[(None, "invalid_request", None)] * 5,
    ]


@pytest.mark.both_databases
async def test_retention_deletes_old_hops_and_errors_but_not_a_chain_with_a_receipt(
    oauth, broker, paid_chain, advance_clock, purge_expired_rows, monkeypatch
):
    monkeypatch.setattr(retention, "BATCH_SIZE", 10)
    retained_events = list_events(broker)
    other_chain = await oauth.create_chain()
    for _ in range(12):
        assert_success(await oauth.exchange("travel", other_chain["travel"], "booking"))
    assert_success(await oauth.revoke("app", other_chain["lease"]))
    await oauth.start(target="nobody")
    await wait_until(lambda: list_error_events(broker))
    all_events = list_events(broker)
    advance_clock(29 * 86400)
    await purge_expired_rows()
    assert list_events(broker) == all_events
    assert run_sql(broker, "SELECT count(*) FROM spent") == [(0,)]
    advance_clock(2 * 86400)
    await purge_expired_rows()
    assert list_events(broker) == retained_events
    assert run_sql(broker, "SELECT (SELECT count(*) FROM tokens), (SELECT count(*) FROM revocations)") == [(4, 0)]
