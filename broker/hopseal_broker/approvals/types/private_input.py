"""The `private_input` approval type: values that the user enters for the requesting agent only."""

from typing import override

from hopseal.wire.authorization_details import PrivateInput
from hopseal_broker.approvals.handler import ApprovalHandler
from hopseal_broker.errors import PageError
from hopseal_broker.rules.forms import Form
from hopseal_broker.rules.policy import Policy

MAX_INPUT_LENGTH = 500


class PrivateInputHandler(ApprovalHandler[PrivateInput]):
    details_class = PrivateInput

    @classmethod
    @override
    def build_sample(cls, policy: Policy, asker: str) -> PrivateInput:
        return PrivateInput({"any": "any"})

    @override
    def collect_user_input(self, form: Form) -> dict[str, str]:
        values = {name: form.get(f"field.{name}", "").strip() for name in self.details.fields}
        if not all(0 < len(value) <= MAX_INPUT_LENGTH for value in values.values()):
            # The values are private, so the message must not include one.
            raise PageError("unfilled", f"Fill in every field, with at most {MAX_INPUT_LENGTH} characters each.")
        return values
