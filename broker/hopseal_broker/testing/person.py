"""A simulated user with a passkey, who uses the same pages and endpoints as a browser."""

import json
from collections.abc import Iterable, Mapping
from html.parser import HTMLParser
from typing import Self
from urllib.parse import urldefrag

import httpx
from webauthn.helpers import bytes_to_base64url

from hopseal.wire import urls
from hopseal_broker.testing import loopback
from hopseal_broker.testing.passkey import SoftwarePasskey


class PageRequestRejected(Exception):
    """The broker rejected a request from a `Person`, or the page did not offer the action.

    Attributes:
        code: The error code.
        description: The error description, or the text of the page's alert.
        status: The HTTP status code.
    """

    def __init__(self, code: str, description: str, status: int) -> None:
        super().__init__(f"The broker rejected the request ({status} {code}): {description}")
        self.code = code
        self.description = description
        self.status = status


class Page(HTMLParser):
    """A parsed HTML page.

    Args:
        html: The page's source.

    Attributes:
        alert: The text of its `role="alert"` element.
    """

    def __init__(self, html: str) -> None:
        super().__init__()
        self.alert = ""
        self._in_alert = False
        self._elements: list[dict[str, str]] = []
        self.feed(html)

    def find_values(self, attribute: str, *, having: str | None = None, **expected_attributes: str) -> list[str]:
        """Returns an attribute's value from each matching element, in document order.

        Args:
            attribute: The attribute to read.
            having: Another attribute that the element must have.
            **expected_attributes: Attribute values that the element must have.
        """
        return [
            element[attribute]
            for element in self._elements
            if attribute in element
            and (having or attribute) in element
            and expected_attributes.items() <= element.items()
        ]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._elements.append({name: value or "" for name, value in attrs})
        if ("role", "alert") in attrs:
            self._in_alert = True

    def handle_endtag(self, tag: str) -> None:
        if tag == "p":
            self._in_alert = False

    def handle_data(self, data: str) -> None:
        if self._in_alert:
            self.alert = " ".join(f"{self.alert} {data}".split())


class Person:
    """A user with a passkey and a cookie jar, who uses the broker's pages over HTTP.

    Close it with `aclose` or `async with`. A method raises `PageRequestRejected` if the broker rejects its request.

    Args:
        issuer: The broker's issuer URL.
        passkey: The user's passkey. Defaults to a new one.
        transport: A custom httpx transport.

    Attributes:
        passkey: The passkey that signs challenges.
        origin: The broker's origin.
        http: The HTTP client, which holds the session cookie.
    """

    def __init__(
        self, issuer: str, passkey: SoftwarePasskey | None = None, *, transport: httpx.AsyncBaseTransport | None = None
    ) -> None:
        self.passkey = passkey or SoftwarePasskey()
        self.origin = urls.get_origin(issuer)
        self.http = loopback.create_client(base_url=issuer, headers={"Origin": self.origin}, transport=transport)
        self._returned_urls: set[str] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Closes the HTTP client."""
        await self.http.aclose()

    async def enrol(self, invite_url: str) -> None:
        """Registers the passkey, which also starts a session.

        Args:
            invite_url: The URL from `LocalBroker.invite` or `hopseal user invite`.
        """
        url, invite = urldefrag(invite_url)
        await self.open(url)
        options = (await self.post(f"{url}/options", {"invite": invite})).json()
        await self.post(url, {"invite": invite, "credential": json.dumps(self.passkey.create(options, self.origin))})

    async def sign_in(self) -> None:
        """Starts a session with the passkey."""
        options = (await self.post("/sign-in/options")).json()
        await self.post("/sign-in", {"credential": json.dumps(self.passkey.get(options, self.origin))})

    async def leave_for(self, provider: str, url: str = "/inbox") -> str:
        """Starts a sign-in at an identity provider.

        Args:
            provider: The provider's name in the config.
            url: The page on which to press the provider's button.

        Returns:
            The provider's authorization URL, which is not followed.
        """
        page = Page((await self.http.get(url)).text)
        fields = {name: value for name in ("back", "again") for value in page.find_values("value", name=name)}
        return str((await self.post(f"/providers/{provider}/sign-in", fields)).json()["url"])

    async def come_back(self, callback_url: str) -> str:
        """Completes a sign-in at an identity provider.

        Args:
            callback_url: The broker's callback URL, with the provider's authorization response.

        Returns:
            The URL that the broker redirects to.
        """
        response = await self.http.get(callback_url)
        if not response.is_redirect:
            raise _build_rejection(response)
        return response.headers["location"]

    async def create_first_passkey(self) -> None:
        """Registers the passkey for a user who has just signed in at an identity provider."""
        options = (await self.post("/first-passkey/options")).json()
        await self.post("/first-passkey", {"credential": json.dumps(self.passkey.create(options, self.origin))})

    async def sign_out(self) -> None:
        """Ends the session."""
        await self.post("/sign-out")

    async def allow(self, authorize_url: str, scopes: Iterable[str] | None = None, *, budget: str | None = None) -> str:
        """Allows an authorization request on the consent page.

        Args:
            authorize_url: The authorization URL that the app redirects the user to.
            scopes: The scopes to leave selected. Defaults to all requested scopes.
            budget: An amount that replaces the requested budget.

        Returns:
            The app's redirect URI with the authorization code, which is not followed.

        Raises:
            PageRequestRejected: The request was rejected or already allowed.
        """
        response = await self.http.get(authorize_url)
        if not response.is_redirect:
            response = await self._submit_consent(_parse_page(response), scopes, budget)
        location = response.headers["location"]
        query = httpx.URL(location).params
        if "code" not in query:
            raise PageRequestRejected(
                query.get("error", "no_code"), query.get("error_description", ""), response.status_code
            )
        return location

    async def _submit_consent(self, page: Page, scopes: Iterable[str] | None, budget: str | None) -> httpx.Response:
        if page.find_values("data-page") == ["consent_allowed"]:
            raise PageRequestRejected("already_allowed", "This request is already allowed. Start a new login.", 200)
        form: dict[str, str | list[str]] = {
            "principal": page.find_values("value", name="principal"),
            "scope": page.find_values("value", name="scope") if scopes is None else list(scopes),
            "budget": page.find_values("value", name="budget") if budget is None else budget,
            "decision": "allow",
        }
        return await self.post(page.find_values("action")[-1], form)

    async def inbox(self) -> list[str]:
        """Returns the URLs of the user's pending approvals, oldest first."""
        approval_urls = []
        next_page_urls = ["/inbox"]
        while next_page_urls:
            page = await self.open(next_page_urls[0])
            approval_urls += _list_approval_urls(page)
            next_page_urls = page.find_values("href", rel="next")
        return approval_urls

    async def wait_for_next_request(self) -> str:
        """Waits on the inbox's event stream for a pending approval that this method has not yet returned.

        Only the 50 oldest pending approvals are considered.

        Returns:
            The approval's URL.

        Raises:
            PageRequestRejected: The session or the stream ended.
        """
        async with self.http.stream("GET", "/inbox/events") as response:
            if response.is_error:
                await response.aread()
                raise _build_rejection(response)
            async for line in response.aiter_lines():
                if line == "event: signed-out":
                    raise _build_signed_out_error(response)
                if not line.startswith("data: "):
                    continue
                event = json.loads(line.removeprefix("data: "))
                for url in _list_approval_urls(Page(event["html"])):
                    if url not in self._returned_urls:
                        self._returned_urls.add(url)
                        return url
        raise PageRequestRejected(
            "stream_ended", "The inbox's event stream ended without a new request.", response.status_code
        )

    async def approve(self, url: str, /, **input_values: str) -> None:
        """Approves a request with the passkey.

        Args:
            url: The approval's URL.
            **input_values: The values for a private input, by field name.

        Raises:
            PageRequestRejected: The page has no Approve button, or the broker rejected the decision.
        """
        page = await self.open(url)
        state = page.find_values("data-state")[0]
        if state != "pending":
            raise PageRequestRejected(
                "not_pending", f"This request is already {state}, so its page has no Approve button.", 200
            )
        if not page.find_values("data-options"):
            raise PageRequestRejected("no_passkey", "This user has no passkey, so the page has no Approve button.", 200)
        credential = self.passkey.get(json.loads(page.find_values("data-options")[0]), self.origin)
        fields = {f"field.{name}": value for name, value in input_values.items()}
        form_url = page.find_values("action", having="data-options")[0]
        await self.post(form_url, {"credential": json.dumps(credential), **fields})

    async def deny(self, url: str) -> None:
        """Denies a request.

        Args:
            url: The approval's URL.
        """
        await self.post(f"{url}/deny")

    async def deny_and_stop(self, url: str) -> None:
        """Denies a request and revokes its chain.

        Args:
            url: The approval's URL.
        """
        await self.post(f"{url}/deny-and-stop")

    async def receipt(self, url: str) -> str:
        """Downloads the receipt of a redeemed approval.

        Args:
            url: The approval's URL.

        Returns:
            The receipt, as a JWT.
        """
        response = await self.http.get(f"{url}/receipt", follow_redirects=True)
        _parse_page(response)
        return response.text

    async def stop(self, chain_id: str) -> None:
        """Revokes one of the user's chains.

        Args:
            chain_id: The chain's ID.
        """
        await self.post(f"/account/jobs/{chain_id}/stop")

    async def add_passkey(self, new_passkey: SoftwarePasskey) -> None:
        """Registers another passkey. `self.passkey` confirms the change, and remains the one in use.

        Args:
            new_passkey: The passkey to register.
        """
        options = (await self.post("/account/passkeys/add/options")).json()
        fields = {"credential": json.dumps(new_passkey.create(options, self.origin))}
        await self._post_with_confirmation("/account/passkeys/add", "confirmation", fields)

    async def remove_passkey(self, passkey: SoftwarePasskey) -> None:
        """Removes a passkey. `self.passkey` confirms the change.

        Args:
            passkey: The passkey to remove.
        """
        await self._post_with_confirmation(
            "/account/passkeys/remove", "options", {"passkey": bytes_to_base64url(passkey.credential_id)}
        )

    async def _post_with_confirmation(self, url: str, options_path: str, fields: dict[str, str]) -> None:
        options = (await self.post(f"{url}/{options_path}", fields)).json()
        await self.post(url, fields | {"confirmation": json.dumps(self.passkey.get(options, self.origin))})

    async def open(self, url: str) -> Page:
        """Fetches and parses a page.

        Args:
            url: An absolute URL, or a path below the issuer.

        Returns:
            The page.

        Raises:
            PageRequestRejected: The response is an error or the sign-in page.
        """
        return _parse_page(await self.http.get(url))

    async def post(self, url: str, fields: Mapping[str, str | list[str]] | None = None) -> httpx.Response:
        """Submits a form, and asks for a JSON response.

        Args:
            url: An absolute URL, or a path below the issuer.
            fields: The form fields.

        Returns:
            The response. A redirect is not followed.

        Raises:
            PageRequestRejected: The response has an error status.
        """
        response = await self.http.post(url, data=fields, headers={"Accept": "application/json"})
        if response.is_error:
            raise _build_rejection(response)
        return response


def _parse_page(response: httpx.Response) -> Page:
    if response.is_error:
        raise _build_rejection(response)
    page = Page(response.text)
    if page.find_values("data-page") == ["sign_in"]:
        raise _build_signed_out_error(response)
    return page


def _list_approval_urls(page: Page) -> list[str]:
    return page.find_values("href", having="data-request")


def _build_rejection(response: httpx.Response) -> PageRequestRejected:
    if response.headers.get("content-type") == "application/json":
        body = response.json()
        return PageRequestRejected(body["error"], body["error_description"], response.status_code)
    page = Page(response.text)
    error_codes = page.find_values("data-error")
    return PageRequestRejected(error_codes[0] if error_codes else "refused", page.alert, response.status_code)


def _build_signed_out_error(response: httpx.Response) -> PageRequestRejected:
    return PageRequestRejected(
        "signed_out", "The page requires a session. Enrol or sign in first.", response.status_code
    )
