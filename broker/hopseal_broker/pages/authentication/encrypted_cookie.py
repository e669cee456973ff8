"""Encrypted cookies that hold the state of a flow between two requests.

The cookie binds the flow to one browser, and lets an anonymous client start it without a database write. It does not
prevent replay: the transaction that completes the flow must consume the challenge or `state` in it.
"""

import json
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING

from starlette.responses import Response

from hopseal_broker.pages.authentication.cookies import Cookie
from hopseal_broker.pages.context import PageContext

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


@dataclass(frozen=True, slots=True)
class EncryptedCookie[T: DataclassInstance]:
    """Stores a dataclass as a JSON array. `from_fields` rebuilds it from the array's items."""

    cookie: Cookie
    from_fields: Callable[..., T]

    def compute_expiry(self) -> int:
        """Returns the expiry time for a new value. The caller stores and checks it, as a client can ignore Max-Age."""
        return int(time.time()) + self.cookie.max_age_seconds

    def set(self, page_context: PageContext, response: Response, purpose: str, value: T) -> None:
        plaintext = json.dumps(astuple(value), separators=(",", ":"))
        ciphertext = page_context.broker.vault.encrypt(purpose, plaintext.encode())
        self.cookie.set(page_context.config, response, ciphertext)

    def read(self, page_context: PageContext, purpose: str) -> T | None:
        """Returns None if the cookie is missing, is invalid, or was encrypted for another `purpose`."""
        ciphertext = self.cookie.read(page_context.config, page_context.request) or ""
        try:
            fields = json.loads(page_context.broker.vault.decrypt(purpose, ciphertext))
        except ValueError:
            return None
        return self.from_fields(*fields)

    def clear(self, page_context: PageContext, response: Response) -> None:
        self.cookie.clear(page_context.config, response)
