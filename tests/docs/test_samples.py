"""Runs each Python code block in the docs against a real broker.

`find_sample(page, substring)` claims the one block on `page` that contains `substring`. An unclaimed block fails the
suite.
"""
# ruff: noqa: F811

import ast
import inspect
import re
from pathlib import Path
from typing import NamedTuple
from unittest.mock import AsyncMock

import httpx
import pytest
from fastapi import FastAPI

import hopseal
from examples.tested_agent.shop import create_app
from hopseal.a2a.protocol.consent_extension import declares_resume
from hopseal_broker.testing.kit import Kit
from hopseal_trip.payments import PRICE
from tests.e2e.secrets.conftest import (
    calendar,  # noqa: F401
    connect,  # noqa: F401
)
from tests.sdk.conftest import a2a_harness  # noqa: F401
from tests.support.a2a_harness import ScriptedExecutor, build_agent_message, build_card
from tests.support.sample_config import BOOK, CHARGE

pytest_plugins = ["hopseal_broker.testing.fixtures"]

ROOT = Path(__file__).parents[2]
TUTORIAL = "docs/tutorial.md"  # test_tutorial.py runs all of it.
_FENCED = re.compile(r"^( *)(```+|~~~+) *(\w*).*\n((?:.*\n)*?) *\2", re.MULTILINE)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    code: str
    preceding_text: str  # The page up to this block.


def iter_code_blocks(page):
    text = (ROOT / page).read_text()
    for match in _FENCED.finditer(text):
        preceding_text, code = text[: match.start()], re.sub(f"(?m)^{match[1]}", "", match[4])
        yield Block(page, preceding_text.count("\n") + 1, match[3].lower(), code, preceding_text)


PAGES = ["README.md", *(page.relative_to(ROOT).as_posix() for page in sorted(ROOT.glob("docs/**/*.md")))]
PYTHON_BLOCKS = [
    block for page in PAGES for block in iter_code_blocks(page) if block.language.startswith("py") and page != TUTORIAL
]
CLAIMED_BLOCKS = set()


def find_sample(page, substring):
    matches = [block for block in PYTHON_BLOCKS if block.page == page and substring in block.code]
    assert len(matches) == 1, f"{page} has {len(matches)} Python blocks with {substring!r}"
    CLAIMED_BLOCKS.update(matches)
    return matches[0]


def parametrize_sample(page, substring):
    return pytest.mark.parametrize("block", [find_sample(page, substring)], ids=[page])


def compile_block(block):
    # The blank lines make a traceback point at the page's own line.
    return compile("\n" * block.line + block.code, ROOT / block.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


async def run_block(block, **namespace):
    """Executes `block`, and returns its global namespace."""
    namespace = {"hopseal": hopseal, **namespace}
    result = eval(compile_block(block), namespace)
    if inspect.iscoroutine(result):
        await result
    return namespace


def create_executor_body(block, **namespace):
    """Returns an executor body that runs `block`."""

    async def execute(context, task):
        await run_block(block, **namespace)
        await task.complete()

    return execute


async def complete_booking(context, task):
    await task.complete(build_agent_message(task, "Booked."))


@pytest.fixture
def environment(broker, monkeypatch, tmp_path):
    """Sets travel's environment variables, as `hopseal agent add` prints them."""
    key_file = tmp_path / "travel.pem"
    key_file.write_bytes(broker.keys["travel"].to_pem())
    values = {"ISSUER": broker.issuer, "AGENT_ID": "travel", "KEY_FILE": key_file, "AGENT_URL": broker.url("travel")}
    for name, value in values.items():
        monkeypatch.setenv(f"HOPSEAL_{name}", str(value))


def test_every_python_block_is_run():
    assert [f"{block.page}:{block.line}" for block in PYTHON_BLOCKS if block not in CLAIMED_BLOCKS] == []


@pytest.mark.broker(agents={"travel": {"may_ask": {"payment": CHARGE}}})
@pytest.mark.parametrize(
    "blocks", [[find_sample(page, ".approve(") for page in ("README.md", "docs/sdk.md", "docs/resume.md")]]
)
async def test_an_executor_delegates_and_charges(blocks, a2a_harness, alice, environment):
    async def execute(context, task):
        await create_executor_body(block, processor=processor, hotel=hotel, **namespace)(context, task)

    hotel = hopseal.Payee(id="hotel-1", name="Hotel Lisboa")
    namespace = {
        "BOOKING_URL": a2a_harness.url("booking"),
        "card": build_card(),
        "executor": ScriptedExecutor(complete_booking),
    }
    booking = await a2a_harness.serve_agent("booking", complete_booking)
    await a2a_harness.serve_agent("travel", execute)
    for block in blocks:
        processor, booking.runs = AsyncMock(), 0
        task = await a2a_harness.send("travel")
        await alice.approve(await alice.wait_for_next_request())
        (receipt,) = (await task.result()).receipts
        processor.charge.assert_awaited_once_with("412.50", idempotency_key=receipt.id)
        assert booking.runs == 1, block.page


@parametrize_sample("docs/resume.md", "hopseal.a2a.serve(")
async def test_serving_a_resumable_agent(block, a2a_harness, broker):
    executor = ScriptedExecutor(complete_booking)
    namespace = await run_block(block, agent=broker.agent("travel"), card=build_card(), executor=executor)
    await broker.host("travel", namespace["app"])
    assert declares_resume((await (await a2a_harness.send("travel")).result()).card)


@parametrize_sample("docs/sdk.md", "hopseal.a2a.serve(")
async def test_serving_an_agent(block, a2a_harness, broker, environment):
    namespace = await run_block(block, card=build_card(), executor=ScriptedExecutor(complete_booking))
    await broker.host("travel", namespace["app"])
    assert (await (await a2a_harness.send("travel")).result()).text == "Booked."
    with pytest.raises(hopseal.DelegationFailed, match="insufficient_scope"):
        await a2a_harness.send("travel", scopes=[CHARGE])
    await namespace["agent"].aclose()


@pytest.mark.broker(agents={"travel": {"may_ask": {"payment": BOOK}}})
@parametrize_sample("docs/sdk.md", "begin_login(")
async def test_starting_a_chain(block, a2a_harness, broker, alice, capsys):
    await a2a_harness.serve_agent("travel", a2a_harness.pay)
    namespace = {"agent": broker.agent("app"), "TRAVEL_URL": a2a_harness.url("travel"), "session": {}}
    # The user gives consent between the block's first paragraph and the rest.
    first, _, rest = block.code.partition("\n\n")
    namespace = await run_block(block._replace(code=first), CALLBACK=f"{a2a_harness.url('app')}/callback", **namespace)
    namespace["callback_url"] = await alice.allow(namespace["login"].url)
    namespace["show"] = lambda urls: [namespace["agent"]._start_background_task(alice.approve(url)) for url in urls]
    await run_block(block._replace(code=rest, line=block.line + first.count("\n") + 2), **namespace)
    assert capsys.readouterr().out == "Paid\n"


@parametrize_sample("docs/sdk.md", "hopseal.Middleware")
async def test_guarding_a_plain_service(block, tmp_path):
    async with Kit(tmp_path, scopes=["rooms:read"]) as kit:
        app = (await run_block(block, FastAPI=FastAPI, agent=kit.broker.agent("agent")))["app"]
        app.get("/health")(lambda: "ok")
        app.get("/rooms")(lambda: hopseal.caller().principal)
        await kit.host(lambda _: app)
        async with await (await kit.user("alice")).client() as client:
            assert (await client.get("/rooms")).json() == "local|alice"
            unsigned = [await client.get(path, auth=httpx.Auth()) for path in ("/health", "/rooms")]
    assert [response.status_code for response in unsigned] == [200, 401]


@parametrize_sample("docs/sdk.md", "is_outcome_known")
@pytest.mark.parametrize("has_paid", [False, True])
async def test_handling_a_failed_delegation(block, a2a_harness, alice, has_paid):
    async def fail(context, task):
        if has_paid:
            await hopseal.caller().approve(PRICE)
        await task.failed()

    async def execute(context, task):
        await create_executor_body(block, caller=hopseal.caller(), BOOKING_URL=a2a_harness.url("booking"))(
            context, task
        )

    await a2a_harness.serve_agent("payments", fail)
    await a2a_harness.serve_agent("booking", a2a_harness.relay("payments"))
    await a2a_harness.serve_agent("travel", execute)
    task = await a2a_harness.send("travel")
    if has_paid:
        await alice.approve(await alice.wait_for_next_request())
        with pytest.raises(hopseal.DelegationFailed, match="Redeemed before"):
            await task.result()
    else:
        assert (await task.result()).receipts == ()


@parametrize_sample("docs/state.md", "Quotas(")
async def test_setting_quotas(block, a2a_harness, broker):
    namespace = await run_block(
        block, agent=broker.agent("travel"), card=build_card(), executor=ScriptedExecutor(complete_booking)
    )
    await broker.host("travel", namespace["app"])
    assert (await (await a2a_harness.send("travel")).result()).text == "Booked."


@parametrize_sample("docs/state.md", "DatabaseStateStore(")
async def test_sharing_a_services_state(block, a2a_harness, broker, postgres):
    database_url = postgres.create_database().replace("://", "+psycopg://")
    namespace = await run_block(block, FastAPI=FastAPI, agent=broker.agent("travel"), DATABASE_URL=database_url)
    namespace["app"].get("/rooms")(lambda: hopseal.caller().principal)
    await broker.host("travel", namespace["app"])
    async with httpx.AsyncClient(
        auth=(await a2a_harness.start_chain("travel")).auth(a2a_harness.url("travel"))
    ) as client:
        response = await client.get(f"{a2a_harness.url('travel')}/rooms")
        assert response.json() == "corp|alice"
        assert "used before" in (await client.send(response.request, auth=httpx.Auth())).text
    await namespace["engine"].dispose()


@parametrize_sample("docs/secrets.md", "private_input(")
async def test_requesting_secrets(block, tmp_path, calendar, connect):
    connection = {"name": "Calendar", "client_id": "hopseal", "client_secret": "secret", **calendar.endpoints}
    kit = Kit(tmp_path, connections={"calendar": connection | {"scopes": {"calendar.read": "See your calendar"}}})
    booked = AsyncMock()

    async def execute(context, task):
        await create_executor_body(block, caller=hopseal.caller(), book=booked)(context, task)

    async with kit:
        await kit.host(lambda agent: hopseal.a2a.serve(agent, build_card(), ScriptedExecutor(execute)))
        alice = await kit.user("alice")
        task = await alice.send("Go")
        await alice.approve(passport="X1234567")
        url = await alice.person.wait_for_next_request()
        await connect(alice.person, url)
        await alice.person.approve(url)
        await task.result()
    booked.assert_awaited_once_with("X1234567")


@parametrize_sample("docs/testing.md", "pytest_plugins")
async def test_the_kits_first_tests(block, tmp_path):
    tests = [test for name, test in (await run_block(block, create_app=create_app)).items() if name.startswith("test_")]
    assert len(tests) == 2
    for test in tests:
        async with Kit(tmp_path / test.__name__) as kit:
            await test(kit)


@parametrize_sample("docs/testing.md", "pytest.mark.hopseal")
async def test_the_kits_marker(block, tmp_path):
    def create_travel(agent, booking_url):
        async def relay(context, task):
            await task.complete(build_agent_message(task, (await hopseal.caller().delegate(booking_url, "Go")).text))

        return hopseal.a2a.serve(agent, build_card(), ScriptedExecutor(relay), scopes=[BOOK])

    booking = ScriptedExecutor(complete_booking)
    apps = {
        "create_travel": create_travel,
        "create_booking": lambda agent: hopseal.a2a.serve(agent, build_card(), booking),
    }
    test = (await run_block(block, pytest=pytest, **apps))["test_a_trip"]
    async with Kit(tmp_path, **test.pytestmark[0].kwargs) as kit:
        await test(kit)
    assert booking.runs == 1


def expect(locator):
    from playwright.async_api import expect  # Imported here because it is slow to import.

    return expect(locator)


# This block defines a test that uses this suite's fixtures, so executing it here lets pytest collect it.
exec(compile_block(find_sample("docs/pages.md", "pytest.mark.browser")))
