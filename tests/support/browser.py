"""A Chromium page with a virtual WebAuthn authenticator.

A test that takes `page` fails on any console error, uncaught exception or CSP violation that it does not name with
`console.expect(pattern)`. `@pytest.mark.browser(**options)` changes the options of Playwright's `new_context`.
"""

import re
import shutil

import pytest

PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}
DESKTOP = {"viewport": {"width": 1280, "height": 900}, "is_mobile": False, "has_touch": False}
TIMEOUT_MILLISECONDS = 30_000

_EXECUTABLE_NAMES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
)
_AUTHENTICATOR_OPTIONS = {
    "protocol": "ctap2",
    "transport": "internal",
    "hasResidentKey": True,
    "hasUserVerification": True,
    "isUserVerified": True,
    "automaticPresenceSimulation": True,
}


def pytest_configure(config):
    config.addinivalue_line("markers", "browser(**options): options of the browser's context, such as **DESKTOP")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Checks the console before fixture teardown, because an open page logs errors once its broker stops."""
    result = yield
    if console := getattr(item, "funcargs", {}).get("console"):
        console.check()
    return result


class Console:
    """The errors of every page in the browser. Chromium reports a CSP violation as one."""

    def __init__(self):
        self.errors = []
        self._expected_patterns = []

    def expect(self, pattern):
        """Allows errors that match the regular expression `pattern`."""
        self._expected_patterns.append(pattern)

    def check(self):
        unexpected = [
            error for error in self.errors if not any(re.search(pattern, error) for pattern in self._expected_patterns)
        ]
        if unexpected:
            pytest.fail("The browser reported:\n" + "\n".join(unexpected), pytrace=False)

    def watch(self, context):
        context.on("console", self._record_message)
        context.on("weberror", lambda uncaught: self.errors.append(f"Uncaught {uncaught.error}"))

    def _record_message(self, message):
        if message.type == "error":
            self.errors.append(f"{message.text} ({message.location.get('url')})")


class Authenticator:
    """Chromium's virtual authenticator. It is attached to one page, and accepts each prompt immediately."""

    def __init__(self, devtools, authenticator_id):
        self._devtools, self._id = devtools, {"authenticatorId": authenticator_id}

    @classmethod
    async def attach_to_page(cls, page):
        devtools = await page.context.new_cdp_session(page)
        await devtools.send("WebAuthn.enable")
        result = await devtools.send("WebAuthn.addVirtualAuthenticator", {"options": _AUTHENTICATOR_OPTIONS})
        return cls(devtools, result["authenticatorId"])

    async def set_user_verified(self, verified):
        await self._devtools.send("WebAuthn.setUserVerified", self._id | {"isUserVerified": verified})


async def click_button(page, name):
    await page.get_by_role("button", name=name, exact=True).click()


async def enrol(page, broker, name="corp|alice"):
    """Enrols and signs in a user, ending on the inbox page. The default is the user of `oauth.start()`."""
    await page.goto(await broker.invite(name))
    await click_button(page, "Create passkey")
    await page.wait_for_url(broker.config.url("/inbox"))


@pytest.fixture
def console():
    return Console()


@pytest.fixture
async def page(request, console):
    executable = next(filter(None, map(shutil.which, _EXECUTABLE_NAMES)), None)
    if executable is None:
        pytest.skip(f"Chromium is not installed: none of {', '.join(_EXECUTABLE_NAMES)} is on PATH")
    from playwright.async_api import async_playwright, expect  # Imported here because it is slow to import.

    marker = request.node.get_closest_marker("browser")
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=executable, args=_FLAGS) as browser,
    ):
        context = await browser.new_context(**PHONE | (marker.kwargs if marker else {}))
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        console.watch(context)
        page = await context.new_page()
        page.authenticator = await Authenticator.attach_to_page(page)
        yield page
