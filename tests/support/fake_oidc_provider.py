"""A fake OpenID provider on loopback. Tests can modify its discovery document, JWKS and token responses."""

import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from joserfc.jwk import ECKey

from tests.support.signing import remove_omitted, sign


class FakeOidcProvider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.issuer = f"http://127.0.0.1:{self.server_port}"
        self.metadata = {
            "issuer": self.issuer,
            "jwks_uri": f"{self.issuer}/jwks",
            "authorization_endpoint": f"{self.issuer}/authorize",
            "token_endpoint": f"{self.issuer}/token",
            "authorization_response_iss_parameter_supported": True,
        }
        self.keys = [ECKey.generate_key(auto_kid=True)]
        self.status = 200
        self.jwks_fetches = 0
        self.metadata_fetches = 0
        self.jwk_members = {}  # Added to each published key.
        self.token_requests = []  # (headers, form) pairs.
        self.token_response = None  # (status, headers, body), to override the valid response.
        self.userinfo = {}
        self._id_tokens = {}

    def issue_token(self, sub="alice", *, key=None, header=None, **claims):
        key, now = key or self.keys[-1], int(time.time())
        default_claims = {"iss": self.issuer, "sub": sub, "aud": "app-client", "iat": now, "exp": now + 600}
        return sign(key, {"kid": key.kid, **(header or {})}, default_claims | claims)

    def authorize(self, url, sub="alice", *, answer=None, **claims):
        """Authenticates `sub` for the authorization request `url`, and returns the callback URL.

        The code is reusable, so that tests can check that the broker enforces single use.
        """
        request, code = dict(parse_qsl(urlsplit(url).query)), secrets.token_urlsafe()
        default_claims = {"aud": request["client_id"], "nonce": request["nonce"], "auth_time": int(time.time())}
        self._id_tokens[code] = self.issue_token(sub, **default_claims | claims)
        query = {"code": code, "state": request["state"], "iss": self.issuer} | (answer or {})
        return f"{request['redirect_uri']}?{urlencode(remove_omitted(query))}"

    def redeem(self, code):
        if code not in self._id_tokens:
            return 400, {}, b'{"error": "invalid_grant"}'
        tokens = {"id_token": self._id_tokens[code], "access_token": "opaque", "token_type": "Bearer"}
        return 200, {"Set-Cookie": "seen=1"}, json.dumps(tokens).encode()


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        document = self.server.metadata
        if self.path == "/jwks":
            self.server.jwks_fetches += 1
            document = {"keys": [key.as_dict(private=False) | self.server.jwk_members for key in self.server.keys]}
        elif self.path == "/userinfo":
            document = self.server.userinfo if self.headers["Authorization"] == "Bearer opaque" else {}
        else:
            self.server.metadata_fetches += 1
        self._send(self.server.status, {}, json.dumps(document).encode())

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self.server.token_requests.append((self.headers, form))
        self._send(*self.server.token_response or self.server.redeem(form["code"]))

    def _send(self, status, headers, body):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def provider():
    with FakeOidcProvider() as provider:
        threading.Thread(target=provider.serve_forever, args=(0.01,), daemon=True).start()
        yield provider
        provider.shutdown()
