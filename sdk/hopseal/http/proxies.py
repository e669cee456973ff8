"""Selects the proxy for a URL: none for loopback or a NO_PROXY host, otherwise the environment's."""

import contextlib
import ipaddress
import urllib.request

import httpx

from hopseal.wire import urls


def select_proxy(url: httpx.URL) -> str | None:
    """Return the proxy URL for `url`, if any. It may contain a password, so it must not be logged."""
    host = url.raw_host.decode().rstrip(".")
    if urls.is_loopback(host):
        return None
    proxies = urllib.request.getproxies()
    port = url.port or (443 if url.scheme == "https" else 80)
    no_proxy_entries = [entry.strip().lower() for entry in proxies.get("no", "").split(",")]
    if any(_matches_host(entry, host, port) for entry in no_proxy_entries):
        return None
    return proxies.get(url.scheme) or proxies.get("all")


def parse_proxy(proxy_url: str) -> httpx.Proxy:
    # The parser's errors quote the URL, which may contain a password.
    with contextlib.suppress(ValueError, httpx.InvalidURL):
        proxy = httpx.Proxy(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        if proxy.url.scheme in ("http", "https") and proxy.url.host and (proxy.url.port or 0) <= 65535:
            return proxy
    raise httpx.ProxyError("HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not a valid http:// or https:// URL")


def _matches_host(entry: str, host: str, port: int) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    if entry == "*":
        return True
    domain = entry.lstrip("*.")
    return bool(domain) and any(f".{name}".endswith(f".{domain}") for name in (host, f"{host}:{port}"))
