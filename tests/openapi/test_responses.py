"""A running broker's responses, and the requests that it accepts, match the document."""

import pytest

from hopseal_broker.oauth import paths
from hopseal_broker.oauth.grants import GRANTS
from hopseal_broker.oauth.pipeline import MAX_BODY_BYTES
from hopseal_broker.store.engine.database import DatabaseUnavailable
from tests.openapi import contract
from tests.openapi.contract import DOCUMENT, OPERATIONS
from tests.openapi.samples import SAMPLE_BROKER, build_samples, parse_query
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.sample_config import PAYMENT
from tests.support.signing import OMIT

pytestmark = SAMPLE_BROKER
POST_PATHS = [path for path, item in DOCUMENT["paths"].items() if "post" in item]


@pytest.fixture(autouse=True)
def successful_requests(oauth):
    """Validates all traffic of `oauth`, and collects the path and grant type of each successful request."""
    path_grant_pairs = set()

    async def check_exchange(response):
        await response.aread()
        path = response.url.path
        contract.check_response(path, response)
        if response.is_success:
            path_grant_pairs.add((path, contract.check_request(path, response.request).get("grant_type")))

    oauth.event_hooks["response"].append(check_exchange)
    return path_grant_pairs


async def test_every_endpoint_and_grant_succeeds_as_described(oauth, alice, broker, successful_requests):
    for path, agent, form in await build_samples(oauth, alice):
        assert (await oauth.call(agent, path, **form)).is_success, (path, form)
    for path in OPERATIONS.keys() - POST_PATHS:
        await oauth.get(oauth.build_authorize_url() if path == paths.AUTHORIZATION else broker.config.url(path))
    assert {path for path, _ in successful_requests} == OPERATIONS.keys()
    assert {grant for path, grant in successful_requests if path == paths.TOKEN} == GRANTS.keys()


async def test_required_and_forbidden_parameters_are_enforced(oauth, alice):
    for path, agent, form in await build_samples(oauth, alice):
        (schema,) = [
            candidate
            for candidate in contract.list_form_schemas(path)
            if candidate.get("title") == form.get("grant_type")
        ]
        changes = [{name: OMIT} for name in schema["required"]]
        changes += [{name: "x"} for name, parameter in schema["properties"].items() if "not" in parameter]
        for change in changes:
            assert (await oauth.call(agent, path, **form | change)).is_client_error, (path, change)


async def test_pipeline_errors_match_the_document(oauth, broker):
    for path in POST_PATHS:
        assert_oauth_error(await oauth.post(broker.config.url(path), json={}), "invalid_request", "urlencoded")
        assert_oauth_error(await oauth.call("app", path, resource=["a", "b"]), "invalid_target", "more than once")
        assert_oauth_error(await oauth.call("app", path, client_assertion="x"), "invalid_client", "JWT", 401)
        assert_oauth_error(
            await oauth.call("app", path, padding="x" * MAX_BODY_BYTES), "invalid_request", "larger", 413
        )


async def test_wrong_method_returns_405(oauth, broker):
    oauth.event_hooks["response"].clear()
    for path in OPERATIONS.keys() - {paths.AUTHORIZATION}:
        response = await oauth.delete(broker.config.url(path))
        contract.validate(
            assert_oauth_error(response, "invalid_request", "Use", 405), DOCUMENT["components"]["schemas"]["Error"]
        )
        assert response.headers["Allow"] == ("POST" if path in POST_PATHS else "GET, HEAD")


async def test_errors_with_extra_members_match_the_document(oauth, alice):
    chain = await oauth.create_chain()
    approval = await oauth.create_approval(chain=chain, request_key="k")
    assert (await oauth.poll(approval)).json()["approval_state"] == "pending"
    assert (
        "reason" in (await oauth.request_approval(chain["payments"], PAYMENT | {"amount": "1"}, request_key="k")).json()
    )
    await alice.deny(approval["url"])
    assert_oauth_error(await oauth.poll(approval, wait=1), "access_denied", "denied")
    assert_oauth_error(await oauth.request_approval(chain["payments"]), "access_denied", "denied this before")
    token = await oauth.get_approval_token(alice)
    assert_success(await oauth.redeem(token))
    assert "receipt" in assert_oauth_error(await oauth.redeem(token, key="another"), "already_redeemed", "another", 409)
    assert_oauth_error(await oauth.revoke("mallory", chain["lease"]), "unauthorized_client", "issued to")
    assert_success(await oauth.revoke("app", chain["lease"]))
    assert (await oauth.refresh("app", chain["lease"], "travel")).json()["reason"] == "revoked"


@pytest.mark.broker(dpop_nonces=True)
async def test_nonce_challenge_matches_the_document(oauth):
    for path in POST_PATHS:
        if "DPoP" in contract.get_parameter_schema(path, "header")["properties"]:
            response = await oauth.call("app", path)
            assert_oauth_error(response, "use_dpop_nonce", "DPoP-Nonce")
    assert_success(await oauth.start(proof=oauth.build_proof("app", nonce=response.headers["DPoP-Nonce"])))


async def test_authorization_endpoint_errors_match_the_document(oauth):
    redirected = OPERATIONS[paths.AUTHORIZATION]["responses"]["303"]["x-errors"]
    for change in ({"scope": "unknown"}, {"prompt": "none"}, {"response_type": "token"}, {"request": "x"}):
        assert (
            parse_query((await oauth.get(oauth.build_authorize_url(**change))).headers["Location"])["error"]
            in redirected
        )
    for change in ({"client_id": "unknown"}, {"request_uri": "urn:unknown"}):
        for accept in ("text/html", "application/json"):
            assert (await oauth.get(oauth.build_authorize_url(**change), headers={"Accept": accept})).status_code == 400


async def test_database_outage_response_matches_the_document(oauth, broker, monkeypatch):
    async def raise_unavailable(*_, **__):
        raise DatabaseUnavailable("down")

    for name in ("read", "record", "require_writable"):
        monkeypatch.setattr(broker.broker.store, name, raise_unavailable)
    for path in POST_PATHS:
        assert_oauth_error(await oauth.call("app", path), "temporarily_unavailable", "database", 503)
    for url in (broker.config.url("/health/ready"), oauth.build_authorize_url(request_uri="urn:any")):
        assert (await oauth.get(url)).status_code == 503
