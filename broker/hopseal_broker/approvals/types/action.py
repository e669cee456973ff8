"""The `action` approval type."""

from typing import override

from hopseal.wire.authorization_details import Action
from hopseal_broker.approvals.handler import ApprovalHandler
from hopseal_broker.rules.policy import Policy


class ActionHandler(ApprovalHandler[Action]):
    details_class = Action

    @classmethod
    @override
    def build_sample(cls, policy: Policy, asker: str) -> Action:
        return Action("any")
