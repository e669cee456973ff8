import pytest

from hopseal_broker.testing import Person
from tests.broker.pages.support import CLIENT_SECRET


@pytest.fixture
def oidc_login_settings(request, settings, provider):
    """Registers the broker as an OIDC client of `corp`. List it before `broker`. Its parameter adds settings."""
    table = {"name": "Corp", "client_id": "hopseal", "client_secret": CLIENT_SECRET} | getattr(request, "param", {})
    other = {"issuer": f"{provider.issuer}/other", "client_id": "hopseal"}
    closed = {"issuer": f"{provider.issuer}/closed"}
    settings["providers"] = {"corp": settings["providers"]["corp"] | table, "other": other, "closed": closed}


@pytest.fixture
def sign_in_at_provider(provider):
    """Returns a function that signs a user in at `corp` from the page at `url`, and returns the final URL."""

    async def sign_in_at_provider(user, sub="alice", *, url="/inbox", **claims):
        return await user.come_back(provider.authorize(await user.leave_for("corp", url), sub, **claims))

    return sign_in_at_provider


@pytest.fixture
async def anonymous_client(broker):
    """A browser with no cookies, and a passkey that the broker does not know."""
    async with Person(broker.issuer) as user:
        yield user


@pytest.fixture
async def url(oauth, alice):
    """The page URL of a pending approval for Alice."""
    return (await oauth.create_approval())["url"]
