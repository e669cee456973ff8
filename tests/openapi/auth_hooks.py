"""Schemathesis hooks that authenticate generated requests, so that they reach the handlers."""

import json
import random

from tests.support.sample_config import PAYMENT
from tests.support.signing import OMIT, remove_omitted

ASSERTION_TYPE = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
INVALID_VALUES = [OMIT, None, True, -1, 1e400, 2**70, "", "\x00", "\ud800", "é" * 300, [], [[]], {}, {"jkt": []}]


class AuthHook:
    """Applies each mutation rarely, so that most requests have one defect and reach the check for it."""

    def __init__(self, oauth, seed):
        self.oauth = oauth
        self.random = random.Random(seed)

    def choose_with_probability(self, probability):
        return self.random.random() < probability

    def merge_parameters(self, valid_values, generated):
        retained = {name: value for name, value in valid_values.items() if self.choose_with_probability(0.95)}
        return retained | {name: value for name, value in generated.items() if self.choose_with_probability(0.2)}

    def choose_invalid_member(self, *names, rate=0.04):
        return (
            {self.random.choice(names): self.random.choice(INVALID_VALUES)}
            if self.choose_with_probability(rate)
            else {}
        )


class AgentAuthHook(AuthHook):
    def __init__(self, oauth, seed, samples):
        super().__init__(oauth, seed)
        self.samples = samples
        self.unsent_samples = list(samples)

    def __call__(self, case):
        samples = [sample for sample in self.samples if sample.path == case.path]
        if not samples or not isinstance(case.body, dict) or self.choose_with_probability(0.05):
            return
        if sample := next((sample for sample in samples if sample in self.unsent_samples), None):
            self.unsent_samples.remove(sample)  # Sent once unmodified, to show that the hook authenticates.
            self.sign_request(case, sample.agent, sample.form, lambda *_: {})
            return
        sample = self.random.choice(samples)
        generated = {name: value for name, value in case.body.items() if not name.startswith("client_assertion")}
        form = (
            generated
            if self.choose_with_probability(0.2)
            else self.merge_parameters(sample.form | self.choose_misplaced_tokens(sample.form), generated)
        )
        agent = sample.agent if self.choose_with_probability(0.9) else self.random.choice(sorted(self.oauth.keys))
        self.sign_request(case, agent, form, self.choose_invalid_member)

    def choose_misplaced_tokens(self, form):
        """Returns values that no schema generates: valid tokens in the wrong parameter, and invalid nested members."""
        mutations = {}
        for name in form:
            if name.endswith("token") and self.choose_with_probability(0.5):
                valid_values = [
                    value for sample in self.samples for key, value in sample.form.items() if key.endswith("token")
                ]
                provider_token = self.oauth.provider.issue_token(
                    **self.choose_invalid_member("iss", "sub", "aud", "exp", "iat", "cnf", rate=1)
                )
                truncated_token = form[name][: self.random.randrange(len(form[name]))]
                mutations[name] = self.random.choice(
                    [self.random.choice(valid_values), provider_token, truncated_token]
                )
            if name == "authorization_details" and self.choose_with_probability(0.3):
                field, value = self.random.choice([*PAYMENT, "description"]), self.random.choice(INVALID_VALUES)
                mutations[name] = json.dumps([remove_omitted(PAYMENT | {field: value})])
        return mutations

    def sign_request(self, case, agent, form, choose_mutation):
        claims, header = (
            choose_mutation("iss", "sub", "aud", "exp", "iat", "nbf", "jti"),
            choose_mutation("typ", "kid", "crit"),
        )
        assertion = self.oauth.build_assertion(agent, header=header, **claims)
        claims, header = choose_mutation("htm", "htu", "iat", "jti", "nonce"), choose_mutation("typ", "jwk")
        case.headers = {
            **(case.headers or {}),
            "DPoP": self.oauth.build_proof(agent, case.path, header=header, **claims),
        }
        case.body = form | {"client_assertion_type": ASSERTION_TYPE, "client_assertion": assertion}


class BrowserAuthHook(AuthHook):
    def __init__(self, oauth, seed, user, valid_values):
        """`valid_values` has valid values for some parameters, by location: query, path or body."""
        super().__init__(oauth, seed)
        self.user = user
        self.valid_values = valid_values

    def __call__(self, case):
        case.headers = {**(case.headers or {}), "Origin": self.user.origin}
        if self.choose_with_probability(0.5):
            case.headers["Accept"] = "application/json"
        # An authenticated sign-out would end the session for the rest of the run.
        if self.choose_with_probability(0.85) and case.path != "/sign-out":
            case.headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in self.user.http.cookies.items())
        if self.choose_with_probability(0.8):
            case.query = self.merge_parameters(self.valid_values["query"], case.query or {})
            generated = case.path_parameters or {}
            case.path_parameters = {
                name: self.valid_values["path"].get(name, value) for name, value in generated.items()
            }
            if isinstance(case.body, dict):
                case.body = self.merge_parameters(self.valid_values["body"], case.body)
