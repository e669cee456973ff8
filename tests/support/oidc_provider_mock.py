"""oidc-provider-mock on loopback. Version 0.4.8 targets an Authlib older than 1.10, so it is patched here."""

import contextlib
import threading
from operator import attrgetter

import oidc_provider_mock
import pytest
from authlib.integrations.flask_oauth2.requests import FlaskOAuth2Request
from oidc_provider_mock._app import OpenIDCode, RefreshTokenGrant
from werkzeug.serving import make_server


def _apply_unless_refreshing(extension, grant):
    """Authlib's extension hooks into steps that only the code grant has."""
    if not isinstance(grant, RefreshTokenGrant):
        super(OpenIDCode, extension).__call__(grant)


@contextlib.contextmanager
def serve_mock_provider(sub, **claims):
    """Yields the issuer URL of a provider with one user, `sub`."""
    app = oidc_provider_mock.app(require_nonce=True, user_claims=[oidc_provider_mock.User(sub=sub, claims=claims)])
    with pytest.MonkeyPatch.context() as patch, make_server("127.0.0.1", 0, app, threaded=True) as server:
        for name in ("redirect_uri", "data"):  # The broker does not use this class.
            patch.setattr(FlaskOAuth2Request, name, property(attrgetter(f"payload.{name}")), raising=False)
        patch.setattr(OpenIDCode, "__call__", _apply_unless_refreshing)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
