"""Email, chat and webhooks, through Apprise. Only the operator sets these URLs, so private addresses are allowed."""

import asyncio
import os
import urllib.request
from concurrent.futures import ThreadPoolExecutor

lazy import apprise  # Loaded only if the config has an Apprise URL.

from hopseal_broker.config import Notify
from hopseal_broker.errors import OperatorError
from hopseal_broker.notifications import log_filters
from hopseal_broker.notifications.message import DeliveryFailed, Message, Outcome

TIMEOUT_SECONDS = 15
_LOOPBACK_HOSTS = ("localhost", "localhost.", "127.0.0.0/8", "::1")


def find_url_problems(notify: Notify) -> list[str]:
    urls = notify.list_urls("", "someone@example.com")
    for principal in notify.people:
        urls |= notify.list_urls(principal, None)
    invalid_keys = (key for key, url in urls.items() if _load_service(url) is None)
    return [f"{key}: Apprise cannot use this URL. Try it with `apprise --dry-run`." for key in invalid_keys]


def require_valid_urls(notify: Notify) -> None:
    if problems := find_url_problems(notify):
        raise OperatorError("\n".join(problems))


class AppriseChannel:
    def __init__(self, *, threads: int) -> None:
        # Apprise blocks, and would starve DNS lookups in the event loop's default executor.
        self._executor = ThreadPoolExecutor(threads, thread_name_prefix="hopseal-apprise")

    async def send(self, url: str, message: Message) -> Outcome:
        _exclude_loopback_from_proxy()
        if not await asyncio.get_running_loop().run_in_executor(self._executor, _send_notification, url, message):
            raise DeliveryFailed("Apprise reported a delivery failure")
        return Outcome.SENT

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)


def _exclude_loopback_from_proxy() -> None:
    """Apprise accepts no HTTP client. It calls `requests`, whose only proxy setting here is the environment."""
    proxies = urllib.request.getproxies_environment()
    excluded_hosts = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    missing_hosts = [host for host in _LOOPBACK_HOSTS if host not in excluded_hosts]
    if proxies and missing_hosts and excluded_hosts != ["*"]:
        os.environ["no_proxy"] = ",".join(excluded_hosts + missing_hosts)


def _load_service(url: str) -> apprise.Apprise | None:
    log_filters.suppress_apprise_logging()
    asset = apprise.AppriseAsset(app_id="Hopseal", app_desc="Hopseal", image_url_mask="", image_url_logo="")
    # Given a string, Apprise() would split it at each embedded URL. instantiate() creates exactly one service.
    separator = "&" if "?" in url else "?"
    service = apprise.Apprise.instantiate(f"{url}{separator}format=text", asset=asset)
    return None if service is None else apprise.Apprise(service, asset=asset)


def _send_notification(url: str, message: Message) -> bool:
    if (service := _load_service(url)) is None:
        return False
    return bool(service.notify(message.url, message.title, body_format="text", timeout=TIMEOUT_SECONDS))
