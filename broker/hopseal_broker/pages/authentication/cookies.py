"""Cookie definitions. Each is scoped as narrowly as the issuer's URL allows."""

from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response

from hopseal_broker.config import Config
from hopseal_broker.store.users import sessions


@dataclass(frozen=True, slots=True)
class Cookie:
    name: str
    max_age_seconds: int
    same_site: Literal["lax", "strict"]

    def read(self, config: Config, request: Request) -> str | None:
        return request.cookies.get(self._get_prefixed_name(config))

    def set(self, config: Config, response: Response, value: str) -> None:
        base_url = urlsplit(config.url("/"))
        response.set_cookie(
            self._get_prefixed_name(config),
            value,
            max_age=self.max_age_seconds if value else 0,
            path=base_url.path,
            secure=base_url.scheme == "https",
            httponly=True,
            samesite=self.same_site,
        )

    def clear(self, config: Config, response: Response) -> None:
        self.set(config, response, "")

    def _get_prefixed_name(self, config: Config) -> str:
        """RFC 6265bis §4.1.3: no sibling host can set a __Host- cookie, but it requires https and the path /."""
        base_url = urlsplit(config.url("/"))
        if base_url.scheme != "https":
            return self.name
        return f"__Host-{self.name}" if base_url.path == "/" else f"__Secure-{self.name}"


SESSION = Cookie("hopseal-sign-in", sessions.SESSION_SECONDS, "lax")  # Users follow cross-site links.
CHALLENGE = Cookie("hopseal-challenge", 300, "strict")
ATTEMPT = Cookie("hopseal-attempt", 600, "lax")  # The provider's redirect is cross-site.
