import contextlib
import html
import json
import re
from urllib.parse import urldefrag

import pytest

from hopseal_broker.testing.person import PageRequestRejected
from tests.support.sample_config import CHARGE

CLIENT_SECRET = "s3cret:with/odd+characters"


@contextlib.contextmanager
def expect_rejection(code, reason, status=400):
    with pytest.raises(PageRequestRejected) as exception_info:
        yield
    assert (exception_info.value.status, exception_info.value.code) == (status, code), exception_info.value
    assert reason in exception_info.value.description


async def get_approval_state(user, url):
    return (await user.open(url)).find_values("data-state")[0]


async def get_passkey_options(user, url):
    return json.loads((await user.open(url)).find_values("data-options")[0])


def sign_options(user, options, passkey=None):
    """Returns the form that submits an assertion for `options`."""
    return {"credential": json.dumps((passkey or user.passkey).get(options, user.origin))}


async def create_invite_secret(broker, name):
    return urldefrag(await broker.invite(name)).fragment


@contextlib.asynccontextmanager
async def open_event_stream(user, url):
    """Yields a function that waits for the stream's next event, as (name, data)."""
    async with user.http.stream("GET", url) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        lines = response.aiter_lines()

        async def read_event():
            while not (line := await anext(lines)).startswith("event: "):
                pass
            return line.removeprefix("event: "), json.loads((await anext(lines)).removeprefix("data: "))

        yield read_event


ACTION = {"type": "action", "name": "Cancel booking", "params": {"booking": "LX-2291", "<b>note</b>": ""}}
STEP_UP = {"type": "scope", "scope": "mail:send"}
allow_all_approval_types = pytest.mark.broker(
    agents={"payments": {"may_ask": dict.fromkeys(("payment", "action", "scope"), CHARGE)}}
)


def build_budget_parameter(amount, currency="EUR"):
    """Returns the authorization request parameter that gives a chain a budget."""
    return {"authorization_details": json.dumps([{"type": "budget", "amount": amount, "currency": currency}])}


async def get_page_text(user, url):
    response = await user.http.get(url)
    assert response.status_code == 200, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())
