"""Boundary values of the approval request limits and of budgets."""

import pytest

from hopseal.wire.authorization_details import Action, Budget
from hopseal_broker.approvals.registry import create_handler
from hopseal_broker.rules.approval_limits import RequestHistory, check_approval_limits
from tests.broker.rules.support import POLICY, build_payment, expect_oauth_error

BUDGET = Budget("500", "EUR")


def test_the_fifth_pending_approval_and_the_thirtieth_hourly_request_are_allowed():
    assert (
        check_approval_limits(POLICY, RequestHistory(was_denied=False, pending_count=4, hourly_request_count=29))
        is None
    )


@pytest.mark.parametrize("pending_count", [5, 6])
def test_a_sixth_pending_approval_gets_slow_down(pending_count):
    with expect_oauth_error("slow_down", "pending", status=429, reason="too_many_pending"):
        check_approval_limits(
            POLICY, RequestHistory(was_denied=False, pending_count=pending_count, hourly_request_count=0)
        )


@pytest.mark.parametrize("request_count", [30, 31])
def test_a_thirty_first_hourly_request_gets_slow_down(request_count):
    with expect_oauth_error("slow_down", "last hour", status=429, reason="too_many_asks"):
        check_approval_limits(
            POLICY, RequestHistory(was_denied=False, pending_count=0, hourly_request_count=request_count)
        )


@pytest.mark.parametrize(("pending_count", "request_count"), [(0, 0), (5, 30)])
def test_a_denied_request_gets_access_denied_even_over_the_limits(pending_count, request_count):
    with expect_oauth_error("access_denied", "denied", approval_state="denied"):
        check_approval_limits(
            POLICY, RequestHistory(was_denied=True, pending_count=pending_count, hourly_request_count=request_count)
        )


@pytest.mark.parametrize("details", [build_payment("99.99"), build_payment("100"), Action("Delete")])
def test_a_budget_is_inclusive_and_applies_only_to_payments(details):
    assert create_handler(details).check_budget(BUDGET, committed_units=40_000) is None


@pytest.mark.parametrize(
    ("details", "reason"),
    [
        (build_payment("100.01"), "100.00 EUR"),
        (build_payment("100.01", up_to=True), "100.00 EUR"),
        (build_payment("1", "USD"), "USD"),
    ],
)
def test_a_cent_more_or_another_currency_is_over_budget(details, reason):
    with expect_oauth_error("invalid_authorization_details", reason, reason="over_budget"):
        create_handler(details).check_budget(BUDGET, committed_units=40_000)
