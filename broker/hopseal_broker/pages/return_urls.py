"""Return paths and invite URLs."""

import re

from hopseal_broker.config import Config

SESSION_ENDED_PARAMETER = "session_ended"

_ALLOWED_RETURN_PATH = re.compile(
    r"/authorize\?[\w.~%+=&-]*"
    rf"|(/approvals/[0-9a-f]+|/account)(\?{SESSION_ENDED_PARAMETER}=1)?"
    r"|/account/(jobs|history)(\?before=[0-9a-f]+)?"
    r"|/inbox\?after=[0-9a-f]+",
    re.ASCII,
)
_APPROVAL_ACTION = re.compile(r"(/approvals/[0-9a-f]+)/[a-z-]+")
_ACCOUNT_ACTION = re.compile(r"/(account|devices|connections)/.+")
_SESSION_ACTION = re.compile(r"/(sign-in|sign-out|first-passkey|providers/[^/]+/sign-in)(/options)?")


def find_parent_page(path: str, query: str) -> str | None:
    """Returns the path of the page whose form or link targets `path`, or None."""
    if path == "/consent":
        return sanitize_return_path(f"/authorize?{query}") if query else "/inbox"
    if match := _APPROVAL_ACTION.fullmatch(path):
        return match[1]
    if _ACCOUNT_ACTION.fullmatch(path):
        return "/account"
    return "/inbox" if _SESSION_ACTION.fullmatch(path) else None


def sanitize_return_path(untrusted_path: str) -> str:
    """Returns `untrusted_path` if it is one of the broker's pages, or else the inbox, to prevent open redirects."""
    return untrusted_path if _ALLOWED_RETURN_PATH.fullmatch(untrusted_path) else "/inbox"


def build_invite_url(config: Config, secret: str) -> str:
    """Puts `secret` in the fragment, which browsers do not send, so that it appears in no access log."""
    return config.url(f"/enrol#{secret}")
