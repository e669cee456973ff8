"""Validates, normalises and compares the URLs that credentials are sent to."""

import ipaddress
import re
import string
from functools import lru_cache
from urllib.parse import SplitResult, urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}
_UNRESERVED = frozenset(string.ascii_letters + string.digits + "-._~")
_URL_CHARACTERS = re.compile(r"[A-Za-z0-9\-._~:/?#\[\]@!$&'()*+,;=%|]+")


def _split_url(url: str, name: str = "the URL") -> SplitResult:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in _DEFAULT_PORTS and parts.hostname and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        is_valid = False
    if not is_valid or not _URL_CHARACTERS.fullmatch(url):
        raise ValueError(f"{name} is not an absolute http or https URL without a user name")
    return parts


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")  # RFC 6761 §6.3


def require_secure(url: str, *, name: str = "the URL") -> str:
    """Return `url` if it is https, or http with a loopback host. Otherwise raise a ValueError about `name`."""
    parts = _split_url(url, name)
    if parts.scheme != "https" and not is_loopback(parts.hostname or ""):
        raise ValueError(f"{name} must be https; http is for loopback hosts only")
    if "#" in url:
        raise ValueError(f"{name} must not have a fragment")
    return url


def get_origin(url: str) -> str:
    """Return the scheme, host and port of `url`, serialized as in an `Origin` header."""
    parts = _split_url(url)
    host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    port = "" if parts.port in (None, _DEFAULT_PORTS[parts.scheme]) else f":{parts.port}"
    return f"{parts.scheme}://{host}{port}"


@lru_cache(maxsize=1024)
def normalise(url: str) -> str:
    """Return `url` without query and fragment, normalised as in RFC 3986 §6.2.2 and §6.2.3."""
    url = re.split("[?#]", url, maxsplit=1)[0]
    segments = re.sub("%([0-9A-Fa-f]{2})", _normalise_escape, _split_url(url).path).split("/")[1:]
    output_segments: list[str] = []
    for segment in segments:
        if segment == "..":
            del output_segments[-1:]
        elif segment != ".":
            output_segments.append(segment)
    if segments and segments[-1] in (".", ".."):
        output_segments.append("")
    return f"{get_origin(url)}/{'/'.join(output_segments)}"


def _normalise_escape(escape: re.Match[str]) -> str:
    character = chr(int(escape[1], 16))
    return character if character in _UNRESERVED else escape[0].upper()


def is_within(url: str, base: str) -> bool:
    """Return whether `url` equals `base` or has a path below it."""
    try:
        normalised_url = normalise(url)
        normalised_base = normalise(base)
    except ValueError:
        return False
    # Some proxies decode a path before routing it, so an escaped slash could traverse out of `base`.
    if re.search("%2F|%5C", normalised_url):
        return False
    return f"{normalised_url}/".startswith(normalised_base.rstrip("/") + "/")


def build_well_known_url(url: str, name: str) -> str:
    """RFC 8414 §3.1 and RFC 9728 §3.1: the well-known segment goes between the host and the path."""
    return f"{get_origin(url)}/.well-known/{name}{_split_url(url).path.rstrip('/')}"
