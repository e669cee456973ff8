import pytest
from sqlalchemy import insert

from hopseal_broker.store.approvals import requests
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Approval
from hopseal_broker.testing.person import Page
from tests.broker.pages.support import get_page_text, open_event_stream


@pytest.fixture
async def pending_urls(broker, url):
    """The URLs of 120 requests, oldest first."""
    store, (base, _, newest) = broker.broker.store, url.rpartition("/")
    template_row = rows.get_column_values(await store.read(requests.get_approval, newest))
    older = [template_row | {"id": f"{index:032x}"} for index in range(119)]
    await store.write(lambda connection: connection.execute(insert(Approval), older).close())
    return [*(f"{base}/{row['id']}" for row in older), url]


@pytest.mark.both_databases
async def test_inbox_pagination_has_no_gaps_or_duplicates(alice, pending_urls):
    assert "70 more waiting" in await get_page_text(alice, "/inbox")
    pages, next_links = [], ["/inbox"]
    while next_links:
        page = await alice.open(next_links[0])
        pages.append(page.find_values("href", having="data-request"))
        next_links = page.find_values("href", rel="next")
    assert pages == [pending_urls[:50], pending_urls[50:100], pending_urls[100:]]


async def test_event_stream_preserves_the_page_cursor(alice, pending_urls):
    page = await alice.open((await alice.open("/inbox")).find_values("href", rel="next")[0])
    async with open_event_stream(alice, page.find_values("data-events")[0]) as read_event:
        assert (await read_event())[1]["summary"] == "70 more waiting"
        await alice.deny(pending_urls[50])
        assert Page((await read_event())[1]["html"]).find_values("href", having="data-request") == pending_urls[51:101]


@pytest.mark.both_databases
@pytest.mark.parametrize("after", ["", "%00", "%22%3E", "f" * 33])
async def test_malformed_cursor_returns_the_first_page(alice, url, after):
    assert (await alice.open(f"/inbox?after={after}")).find_values("href", having="data-request") == [url]
