import httpx

from tests.broker.pages.support import expect_rejection
from tests.support.oauth_client import assert_success
from tests.support.sample_config import BOOK, CHARGE
from tests.support.signing import OMIT, decode_claims


async def submit_consent(user, authorize_url, **fields):
    response = await user.post(authorize_url.replace("/authorize?", "/consent?"), fields)
    assert response.status_code == 303
    return httpx.URL(response.headers["location"])


async def test_chain_gets_intersection_of_requested_and_selected_scopes(oauth, alice):
    text = (await alice.http.get(oauth.build_authorize_url())).text
    for shown in ("Trip Assistant", "alice (corp)", "Up to 1 hour", "Book travel for you"):
        assert shown in text
    for requested_scope, selected_scopes in [(f"{BOOK} {CHARGE}", [BOOK]), (BOOK, [BOOK, CHARGE, "mail:send"])]:
        callback_url = await alice.allow(oauth.build_authorize_url(scope=requested_scope), selected_scopes)
        claims = decode_claims(assert_success(await oauth.exchange_code(callback_url))["access_token"])
        assert (claims["sub"], claims["scope"]) == ("corp|alice", BOOK)


async def test_code_requires_allow_and_a_selected_scope(broker, oauth, alice):
    for decision in ("deny", "", ["allow", "deny"]):
        callback_url = await submit_consent(
            alice, oauth.build_authorize_url(), principal="corp|alice", scope=BOOK, decision=decision
        )
        assert "code" not in callback_url.params
        assert [callback_url.params[name] for name in ("error", "state", "iss")] == [
            "access_denied",
            "the-state",
            broker.issuer,
        ]
    with expect_rejection("refused", "cannot start without"):
        await alice.allow(oauth.build_authorize_url(), [])


async def test_decision_without_matching_session_redirects_to_form(oauth, alice, anonymous_client):
    for user, principal in [(alice, "corp|bob"), (anonymous_client, "corp|alice")]:
        callback_url = await submit_consent(
            user, oauth.build_authorize_url(), principal=principal, scope=BOOK, decision="allow"
        )
        assert callback_url.params["hopseal_choices"] == "scope=trips%3Abook"
        assert callback_url.copy_remove_param("hopseal_choices") == oauth.build_authorize_url()


async def test_invalid_request_redirects_only_to_a_registered_uri(broker, oauth, alice):
    for change, code, reason, status in [
        ({"client_id": "nobody"}, "invalid_request", "No agent has the client_id", 400),
        ({"redirect_uri": broker.url("mallory") + "/callback"}, "invalid_request", "redirect_uri is not in", 400),
        ({"code_challenge": OMIT}, "invalid_request", "PKCE is required", 303),
        ({"prompt": "none"}, "consent_required", "prompt=none", 303),
    ]:
        with expect_rejection(code, reason, status):
            await alice.allow(oauth.build_authorize_url(**change))
