import pytest

from hopseal_broker.testing.person import Page
from tests.broker.pages.support import open_event_stream
from tests.support.oauth_client import assert_success


@pytest.mark.both_databases
async def test_inbox_streams_the_users_approvals_until_sign_out(oauth, alice):
    async with open_event_stream(alice, "/inbox/events") as read_event:

        async def read_listed_urls():
            return Page((await read_event())[1]["html"]).find_values("href", having="data-request")

        assert await read_listed_urls() == []
        await oauth.create_approval(chain=await oauth.create_chain(oauth.provider.issue_token("bob")))
        url = (await oauth.create_approval())["url"]
        assert await read_listed_urls() == [url]
        await alice.deny(url)
        assert await read_listed_urls() == []
        await alice.sign_out()
        assert await read_event() == ("signed-out", {})


async def test_approval_page_streams_state_changes(oauth, alice):
    approval = await oauth.create_approval()
    async with open_event_stream(alice, f"{approval['url']}/events") as read_event:
        assert (await read_event())[1]["summary"] == "This request is pending"
        await alice.approve(approval["url"])
        assert (await read_event())[1]["summary"] == "This request is approved"
        assert_success(await oauth.redeem(assert_success(await oauth.poll(approval))["access_token"]))
        assert (await read_event())[1]["summary"] == "This request is redeemed"


async def test_approval_page_streams_expiry_without_a_change_event(oauth, alice):
    approval = await oauth.create_approval(requested_expiry="2")
    async with open_event_stream(alice, f"{approval['url']}/events") as read_event:
        while (summary := (await read_event())[1]["summary"]).endswith("pending"):
            pass
    assert summary == "This request is expired"
