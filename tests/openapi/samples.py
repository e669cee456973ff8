"""A successful request for each endpoint that takes a form and for each grant."""

import json
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

import pytest

from hopseal_broker.oauth import paths
from tests.support.oauth_client import CIBA, CODE_VERIFIER, TOKEN_EXCHANGE, TOKEN_TYPE_PREFIX, assert_success
from tests.support.sample_config import CHARGE, PAYMENT

SAMPLE_BROKER = pytest.mark.broker(hop_seconds=300, agents={"mallory": {"acts_alone": True}})


class Sample(NamedTuple):
    path: str
    agent: str
    form: dict[str, str]


def parse_query(url):
    return dict(parse_qsl(urlsplit(url).query))


async def build_samples(oauth, alice):
    chain = await oauth.create_chain()
    chain_to_revoke = await oauth.create_chain()
    details = json.dumps([PAYMENT])
    approved = await oauth.create_approval(chain=chain, scope="openid")
    await alice.approve(approved["url"])
    authorization = parse_query(oauth.build_authorize_url())
    code = parse_query(await alice.allow(oauth.build_authorize_url(scope=f"openid {CHARGE}")))["code"]
    to_redeem, to_introspect = [
        await oauth.get_approval_token(alice, chain=chain, binding_message="Room 12") for _ in range(2)
    ]
    revoked = await oauth.create_chain()
    assert_success(await oauth.revoke("app", revoked["lease"]))

    def build_grant_sample(agent, grant_type, **form):
        return Sample(paths.TOKEN, agent, {"grant_type": grant_type, **form})

    hop_subject = {"subject_token": chain["booking"], "subject_token_type": TOKEN_TYPE_PREFIX + "access_token"}
    provider_subject = {
        "subject_token": oauth.provider.issue_token(),
        "subject_token_type": TOKEN_TYPE_PREFIX + "id_token",
    }
    return [
        Sample(paths.PUSHED_REQUEST, "app", authorization),
        build_grant_sample(
            "app",
            "authorization_code",
            code=code,
            code_verifier=CODE_VERIFIER,
            redirect_uri=authorization["redirect_uri"],
        ),
        build_grant_sample("mallory", "client_credentials", audience="payments"),
        build_grant_sample("app", "refresh_token", refresh_token=chain["lease"], resource=oauth.broker.url("travel")),
        build_grant_sample("app", TOKEN_EXCHANGE, **provider_subject, audience="travel"),
        build_grant_sample("booking", TOKEN_EXCHANGE, **hop_subject, audience="payments", scope=CHARGE),
        build_grant_sample(
            "booking", TOKEN_EXCHANGE, **hop_subject, requested_token_type=TOKEN_TYPE_PREFIX + "refresh_token"
        ),
        build_grant_sample("payments", CIBA, auth_req_id=approved["auth_req_id"]),
        Sample(
            paths.BACKCHANNEL, "payments", {"login_hint_token": chain["payments"], "authorization_details": details}
        ),
        Sample(
            paths.REDEMPTION, "payments", {"token": to_redeem, "authorization_details": details, "idempotency_key": "1"}
        ),
        Sample(paths.INTROSPECTION, "payments", {"token": chain["payments"]}),
        Sample(paths.INTROSPECTION, "app", {"token": chain["lease"]}),
        Sample(paths.INTROSPECTION, "payments", {"token": to_introspect}),
        Sample(paths.INTROSPECTION, "payments", {"token": revoked["payments"]}),
        Sample(paths.RECEIPTS, "payments", {"since": "0", "cursor": "0"}),
        Sample(paths.RECEIPTS, "app", {"token": chain["lease"]}),
        Sample(paths.RECEIPTS, "app", {"token": revoked["travel"], "revoke": "true"}),
        Sample(paths.REVOCATION, "booking", {"token": chain_to_revoke["payments"]}),
        Sample(paths.DIRECTORY, "booking", {"audience": "payments"}),
        Sample(paths.DIRECTORY, "app", {"resource": oauth.broker.url("travel")}),
        Sample(paths.FEED, "payments", {"cursor": "start"}),
        Sample(paths.APPROVAL_FEED, "payments", {"cursor": "start"}),
    ]
