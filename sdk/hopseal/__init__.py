"""Hopseal's SDK: act for one user along a chain of agents, and redeem each of the user's approvals at most once."""

import importlib
from typing import TYPE_CHECKING

lazy from hopseal.chain import Chain
lazy from hopseal.client.agent import Agent
lazy from hopseal.errors import (
    AlreadyRedeemed,
    BrokerError,
    BrokerUnavailable,
    DelegationFailed,
    HopsealError,
    MissingScope,
    NoCaller,
    NotApproved,
)
lazy from hopseal.secret import Secret
lazy from hopseal.server.caller import Caller, caller
lazy from hopseal.server.database_state_store import DatabaseStateStore
lazy from hopseal.server.middleware import Middleware
lazy from hopseal.wire.authorization_details import Action, Budget, Payee, Payment
lazy from hopseal.wire.jose import PrivateKey
lazy from hopseal.wire.tokens import Notice, Receipt

__all__ = [
    "Action",
    "Agent",
    "AlreadyRedeemed",
    "BrokerError",
    "BrokerUnavailable",
    "Budget",
    "Caller",
    "Chain",
    "DatabaseStateStore",
    "DelegationFailed",
    "HopsealError",
    "Middleware",
    "MissingScope",
    "NoCaller",
    "NotApproved",
    "Notice",
    "Payee",
    "Payment",
    "PrivateKey",
    "Receipt",
    "Secret",
    "caller",
]

if TYPE_CHECKING:
    from hopseal import a2a as a2a
else:

    def __getattr__(name: str) -> object:
        # A lazy import would list `a2a` in dir(hopseal), and help(hopseal) would then fail without the `a2a` extra.
        if name == "a2a":
            return importlib.import_module("hopseal.a2a")
        raise AttributeError(f"module 'hopseal' has no attribute {name!r}")
