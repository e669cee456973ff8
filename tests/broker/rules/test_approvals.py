"""Which agents may request an approval, what the passkey signs, and which redemptions an approval allows."""

import hashlib

import pytest

from hopseal.wire.authorization_details import Account, Action, Payee, StepUp
from hopseal.wire.jose import compute_digest
from hopseal_broker.approvals import checks
from hopseal_broker.approvals.registry import create_handler
from hopseal_broker.rules import approvals
from tests.broker.rules.support import HOTEL, NOW, POLICY, build_hop, build_payment, expect_oauth_error


@pytest.mark.parametrize("stored_state", ["pending", "approved"])
def test_an_open_approval_expires_exactly_at_expires_at(stored_state):
    states = [
        approvals.compute_state(stored_state, expires_at=NOW, now=NOW + offset_seconds)
        for offset_seconds in (-0.001, 0, 1)
    ]
    assert states == [stored_state, "expired", "expired"]


@pytest.mark.parametrize("stored_state", ["redeemed", "denied", "cancelled"])
def test_an_approval_that_has_ended_never_expires(stored_state):
    assert approvals.compute_state(stored_state, expires_at=NOW, now=NOW + 1) is approvals.ApprovalState(stored_state)


def test_only_an_open_approval_changes_state_and_only_an_approved_one_is_redeemed():
    transitions = {
        (before, after) for after, previous_states in approvals.REACHED_FROM.items() for before in previous_states
    }
    assert transitions == {
        *(("pending", after) for after in ("approved", "denied", "cancelled")),
        *(("approved", after) for after in ("redeemed", "pending", "cancelled")),
    }


@pytest.mark.parametrize(
    "details", [build_payment(), StepUp("mail pay"), Account("calendar", "read"), Account("calendar", "read write")]
)
def test_the_last_agent_of_a_path_may_request_the_types_in_may_ask(details):
    assert checks.validate_request(POLICY, build_hop(path=("app", "payments", "travel")), details) is None


@pytest.mark.parametrize(
    ("source", "details", "code", "reason"),
    [
        (build_hop(), Action("Delete"), "unauthorized_client", "may_ask"),
        (build_hop(path=("travel", "payments")), build_payment(), "unauthorized_client", "payments may not ask"),
        (build_hop(scopes={"book"}), build_payment(), "invalid_scope", "scope pay"),
        (build_hop(), StepUp("mail root"), "invalid_authorization_details", "'root'"),
        (build_hop(), Account("calendar", "read delete"), "invalid_authorization_details", "may_use"),
        (build_hop(), Account("bank", "read"), "invalid_authorization_details", "may_use"),
        (build_hop(principal="agent|app"), build_payment(), "unknown_user_id", "no person"),
    ],
)
def test_a_request_that_the_config_or_chain_does_not_allow_is_rejected(source, details, code, reason):
    with expect_oauth_error(code, reason):
        checks.validate_request(POLICY, source, details)


@pytest.mark.parametrize(
    ("requested", "chain_remaining_seconds", "expected_lifetime"),
    [(None, 9000, 600), (599, 9000, 599), (601, 9000, 600), (None, 599, 599)],
)
def test_an_approval_ends_by_the_request_the_policy_or_the_chain_whichever_is_first(
    requested, chain_remaining_seconds, expected_lifetime
):
    source = build_hop(chain_expires_at=NOW + chain_remaining_seconds)
    assert (
        approvals.compute_expiry(POLICY, source, requested_seconds=requested, now=NOW + 0.9) == NOW + expected_lifetime
    )


def test_the_nonce_commits_to_the_binding_message_and_the_wider_scope():
    assert approvals.build_nonce("random", None) == "random"
    assert approvals.build_nonce("random", "text") == f"random.{compute_digest('text')}"
    assert approvals.build_nonce("random", None, "text") == f"random~{compute_digest('text')}"
    assert approvals.build_nonce("random", "a", "b") == f"random.{compute_digest('a')}~{compute_digest('b')}"


@pytest.mark.parametrize("displayed_texts", [("old", None), (None, "old"), ("old", "older")])
def test_a_rebuilt_nonce_retains_only_the_random_part(displayed_texts):
    assert approvals.build_nonce(approvals.build_nonce("random", *displayed_texts), "new") == approvals.build_nonce(
        "random", "new"
    )


def test_the_challenge_is_the_hash_of_six_members_in_canonical_form():
    receipt = {"nonce": "n", "approval_id": "a", "sub": "é", "txn": "t", "path": ["app"], "details": {}, "iat": 1}
    canonical_json = '{"approval_id":"a","details":{},"nonce":"n","path":["app"],"sub":"é","txn":"t"}'
    assert approvals.compute_challenge(receipt) == hashlib.sha256(canonical_json.encode()).digest()


@pytest.mark.parametrize(
    ("denied", "requested", "is_same_fingerprint"),
    [
        (
            build_payment(),
            build_payment("412.5", payee=Payee("pt500002", "Inn"), description="Again", up_to=True),
            True,
        ),
        (build_payment(), build_payment("412.51"), False),
        (build_payment(), build_payment(currency="USD"), False),
        (build_payment(), build_payment(payee=Payee("PT50 0003", HOTEL.name)), False),
        (Action("Delete all"), Action("DELETE  ALL"), True),
        (Action("Réserver"), Action("RÉSERVER"), True),
        (Action("Delete", {"file": "a"}), Action("Delete", {"file": "b"}), False),
        (StepUp("mail"), StepUp("mail pay"), True),
        (StepUp("mail"), StepUp("mail root"), False),
        (StepUp("book"), StepUp("pay"), False),
        (Account("calendar", "read"), Account("bank", "read"), False),
    ],
)
def test_equivalent_requests_have_the_same_fingerprint(denied, requested, is_same_fingerprint):
    assert (
        checks.compute_fingerprint(denied, build_hop()) == checks.compute_fingerprint(requested, build_hop())
    ) is is_same_fingerprint


def test_only_a_payment_counts_against_a_budget():
    assert create_handler(build_payment()).get_minor_units() == 41250
    assert create_handler(Action("Delete")).get_minor_units() == 0


@pytest.mark.parametrize(("up_to", "amount"), [(False, "412.5"), (True, "412.50"), (True, "412.49"), (True, "0.01")])
def test_a_redemption_has_the_actual_amount_and_the_approved_text(up_to, amount):
    actual = build_payment(amount, payee=Payee(HOTEL.id, "Another name"), description="Other words", up_to=True)
    redeemed_details = checks.validate_redemption_details(build_payment(description="Two nights", up_to=up_to), actual)
    assert redeemed_details == build_payment(amount, description="Two nights")


def test_other_approval_types_accept_equal_details():
    assert checks.validate_redemption_details(Action("Delete", {"a": "1"}), Action("Delete", {"a": "1"})) == Action(
        "Delete", {"a": "1"}
    )


@pytest.mark.parametrize(
    ("approved", "actual", "differing_field"),
    [
        (build_payment(), build_payment("412.51"), "amount"),
        (build_payment(), build_payment("412.49"), "amount"),
        (build_payment(), build_payment("412.49", up_to=True), "amount"),
        (build_payment(up_to=True), build_payment("412.51"), "amount"),
        (build_payment(), build_payment(currency="USD"), "currency"),
        (build_payment(), build_payment(payee=Payee(HOTEL.id.lower(), HOTEL.name)), "payee.id"),
        (build_payment(), Action("Delete"), "details"),
        (Action("Delete"), build_payment(), "details"),
        (Action("Delete", {"a": "1"}), Action("Delete", {"a": "2"}), "details"),
    ],
)
def test_details_that_differ_from_the_approval_are_rejected(approved, actual, differing_field):
    with expect_oauth_error("invalid_authorization_details", f"The {differing_field} "):
        checks.validate_redemption_details(approved, actual)
