"""The security headers of every page response."""

import re

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "manifest-src 'self'; base-uri 'none'; frame-ancestors 'none'"
)

# These paths redirect to an app. Chromium applies form-action to every redirect after a form, including the app's,
# and an app that opened a pop-up needs window.opener. These pages show no agent-supplied text.
_APP_REDIRECT_PATH = re.compile(r"/authorize|/consent|/providers/[^/]+/callback")


def build_security_headers(path: str) -> dict[str, str]:
    headers = {
        "Cache-Control": "no-store",
        "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
        "Cross-Origin-Resource-Policy": "same-origin",
        "Referrer-Policy": "same-origin",  # Under no-referrer, a form's POST has the Origin "null".
        "X-Content-Type-Options": "nosniff",
        "X-Frame-Options": "DENY",
    }
    if not _APP_REDIRECT_PATH.fullmatch(path):
        headers["Content-Security-Policy"] += "; form-action 'self'"
        headers["Cross-Origin-Opener-Policy"] = "same-origin"
    return headers
