"""A sample policy, and builders for the tokens and details that the rules take."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from hopseal.wire.authorization_details import Payee, Payment
from hopseal_broker.errors import OAuthError
from hopseal_broker.rules.downscoping import Token
from hopseal_broker.rules.policy import Policy

NOW = 1_800_000_000
HOTEL = Payee("PT50 0002", "Hotel Lisboa")
CALLBACK = "https://app.example/callback"
POLICY = Policy(
    scopes={"book": "Book", "pay": "Pay", "mail": "Mail"},
    agents={
        "app": {"redirect_uris": [CALLBACK], "may_call": {"travel": ["book", "pay"], "post": ["mail"], "clock": []}},
        "travel": {
            "name": "Travel",
            "url": "https://travel.example",
            "may_call": {"payments": ["pay"], "post": ["mail"], "clock": [], "app": ["pay"], "travel": ["pay"]},
            "may_ask": {"payment": "pay", "scope": "book", "account": "book"},
            "may_use": {"calendar": ["read", "write"]},
        },
        "payments": {"url": "https://pay.example/"},
    },
)


def build_hop(**changes):
    """Returns a hop from app to travel that expires in 100 s, with `changes` applied."""
    default_hop = Token(
        kind="hop",
        id=f"{NOW}000source",
        chain_id="chain",
        principal="local|alice",
        path=("app", "travel"),
        scopes=frozenset({"book", "pay"}),
        issued_at=NOW - 20,
        expires_at=NOW + 100,
        chain_expires_at=NOW + 9000,
    )
    return replace(default_hop, **changes)


def build_payment(amount="412.50", currency="EUR", payee=HOTEL, **fields):
    return Payment(amount, currency, payee, **fields)


@contextmanager
def expect_oauth_error(code, fragment, *, status=400, **members):
    with pytest.raises(OAuthError, match=fragment) as exception_info:
        yield
    assert (exception_info.value.code, exception_info.value.status, exception_info.value.members) == (
        code,
        status,
        members,
    )
