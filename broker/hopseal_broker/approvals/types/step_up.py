"""The `scope` approval type: single use of a scope that the hop lacks."""

from typing import override

from hopseal.wire.authorization_details import StepUp
from hopseal_broker.approvals.handler import ApprovalHandler
from hopseal_broker.errors import InvalidAuthorizationDetails, sanitize_for_message
from hopseal_broker.rules.downscoping import Scopes
from hopseal_broker.rules.policy import Policy


class StepUpHandler(ApprovalHandler[StepUp]):
    details_class = StepUp

    @classmethod
    @override
    def build_sample(cls, policy: Policy, asker: str) -> StepUp:
        return StepUp(min(policy.scopes, default="any"))

    @override
    def validate_request(self, policy: Policy, asker: str) -> None:
        unknown_scopes = set(self.details.scope.split()).difference(policy.scopes)
        if unknown_scopes:
            scope = sanitize_for_message(min(unknown_scopes))
            raise InvalidAuthorizationDetails(f"The scope {scope} is not under [scopes].")

    @override
    def get_denial_details(self, source_scopes: Scopes) -> StepUp:
        # Adding a scope that the hop already has must not make a denied request count as a new one.
        missing_scopes = set(self.details.scope.split()) - source_scopes
        return StepUp(" ".join(missing_scopes)) if missing_scopes else self.details
