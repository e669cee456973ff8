"""A minimal OAuth client that can act as any test agent. It shares no protocol code with the SDK."""

import json
import secrets
import time
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from joserfc.jwk import ECKey

from hopseal.http.responses import get_tls_context
from tests.support.sample_config import PAYMENT
from tests.support.signing import OMIT, decode_claims, remove_omitted, sign

TOKEN_TYPE_PREFIX = "urn:ietf:params:oauth:token-type:"
TOKEN_EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
CIBA = "urn:openid:params:grant-type:ciba"
CODE_VERIFIER = "a-pkce-verifier-" + "x" * 40


def assert_success(response):
    assert response.status_code == 200, response.text
    return response.json()


def assert_oauth_error(response, error, reason, status=400):
    body = response.json()
    assert (response.status_code, body.get("error")) == (status, error), body
    assert reason in body["error_description"], body
    assert "access_token" not in body
    return body


class OAuthClient(httpx.AsyncClient):
    """Has a method for each protocol request. Pass OMIT as a value to omit that parameter or claim."""

    def __init__(self, broker, provider):
        super().__init__(verify=get_tls_context(), timeout=40, limits=httpx.Limits(max_connections=None))
        self.broker, self.provider = broker, provider
        self.keys = {name: ECKey.import_key(key.to_pem()) for name, key in broker.keys.items()}
        self.proof_keys = {name: ECKey.generate_key() for name in broker.keys}

    def build_assertion(self, agent, *, key=None, header=None, **claims):
        now = int(time.time())
        defaults = {"iss": agent, "sub": agent, "aud": self.broker.issuer, "iat": now, "exp": now + 60}
        return sign(key or self.keys[agent], header or {}, defaults | {"jti": secrets.token_hex()} | claims)

    def build_proof(self, agent, path="/token", *, key=None, header=None, **claims):
        key = key or self.proof_keys[agent]
        defaults = {"htm": "POST", "htu": self.broker.config.url(path), "iat": int(time.time())}
        header = {"typ": "dpop+jwt", "jwk": key.as_dict(private=False), **(header or {})}
        return sign(key, header, defaults | {"jti": secrets.token_hex()} | claims)

    async def call(self, agent, path, *, proof=None, headers=(), at=None, **form):
        """Sends an authenticated request to `path`. `at` is the base URL, which defaults to the issuer."""
        form.setdefault("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer")
        if "client_assertion" not in form:
            form["client_assertion"] = self.build_assertion(agent)
        proofs = [] if proof is OMIT else [("DPoP", proof or self.build_proof(agent, path))]
        url = at + path if at else self.broker.config.url(path)
        return await self.post(url, data=remove_omitted(form), headers=[*proofs, *headers])

    def build_authorize_url(self, **parameters):
        defaults = {
            "response_type": "code",
            "client_id": "app",
            "redirect_uri": self.broker.url("app") + "/callback",
            "resource": self.broker.url("travel"),
            "state": "the-state",
            "code_challenge": create_s256_code_challenge(CODE_VERIFIER),
            "code_challenge_method": "S256",
        }
        return self.broker.config.url(f"/authorize?{urlencode(remove_omitted(defaults | parameters))}")

    async def exchange_code(self, callback_url, agent="app", **form):
        defaults = {
            "code": dict(parse_qsl(urlsplit(callback_url).query))["code"],
            "redirect_uri": self.broker.url("app") + "/callback",
            "code_verifier": CODE_VERIFIER,
        }
        return await self.call(agent, "/token", grant_type="authorization_code", **defaults | form)

    async def start(self, token=None, agent="app", target="travel", **form):
        """Starts a chain for corp|alice, unless another provider token is given."""
        form.setdefault("subject_token_type", TOKEN_TYPE_PREFIX + "id_token")
        return await self.exchange(agent, token or self.provider.issue_token(), target, **form)

    async def exchange(self, agent, token, target, **form):
        defaults = {
            "subject_token": token,
            "subject_token_type": TOKEN_TYPE_PREFIX + "access_token",
            "audience": target,
        }
        return await self.call(agent, "/token", **{"grant_type": TOKEN_EXCHANGE} | defaults | form)

    async def take_lease(self, agent, token, **form):
        return await self.exchange(agent, token, OMIT, requested_token_type=TOKEN_TYPE_PREFIX + "refresh_token", **form)

    async def refresh(self, agent, lease, target, **form):
        return await self.call(
            agent, "/token", grant_type="refresh_token", refresh_token=lease, audience=target, **form
        )

    async def request_approval(self, token, details=PAYMENT, agent="payments", **form):
        defaults = {"login_hint_token": token, "authorization_details": json.dumps([details])}
        return await self.call(agent, "/backchannel", proof=OMIT, **defaults | form)

    async def poll(self, approval, agent="payments", *, wait=None, **form):
        headers = [("Prefer", f"wait={wait}")] if wait else []
        return await self.call(
            agent, "/token", grant_type=CIBA, auth_req_id=approval["auth_req_id"], headers=headers, **form
        )

    async def redeem(self, token, details=PAYMENT, key="key-1", agent="payments", **form):
        defaults = {"token": token, "authorization_details": json.dumps([details]), "idempotency_key": key}
        return await self.call(agent, "/redeem", **defaults | form)

    async def revoke(self, agent, token, **form):
        return await self.call(agent, "/revoke", proof=OMIT, token=token, **form)

    async def introspect(self, agent, token):
        return assert_success(await self.call(agent, "/introspect", proof=OMIT, token=token))

    async def read_feed(self, agent, *, wait=None, **form):
        headers = [("Prefer", f"wait={wait}")] if wait else []
        return assert_success(await self.call(agent, "/revocations", proof=OMIT, headers=headers, **form))

    async def create_chain(self, token=None, **form):
        """Returns the hops of a chain to payments, keyed by audience ID, and the app's lease under "lease"."""
        body = assert_success(await self.start(token, **form))
        tokens = {"lease": body["refresh_token"], "travel": body["access_token"]}
        for caller, callee in (("travel", "booking"), ("booking", "payments")):
            tokens[callee] = assert_success(await self.exchange(caller, tokens[caller], callee))["access_token"]
        return tokens

    async def create_approval(self, details=PAYMENT, *, chain=None, **form):
        """Returns the backchannel response, with the approval page's URL added under "url"."""
        chain = chain or await self.create_chain()
        body = assert_success(await self.request_approval(chain["payments"], details, **form))
        return body | {"url": decode_claims(body["notice"])["url"]}

    async def get_approval_token(self, user, details=PAYMENT, **form):
        approval = await self.create_approval(details, **form)
        await user.approve(approval["url"])
        return assert_success(await self.poll(approval))["access_token"]
