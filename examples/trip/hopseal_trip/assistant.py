"""The Trip Assistant app. Each method corresponds to one route of a web app, and takes that browser's session."""

from collections.abc import AsyncIterator, MutableMapping

import hopseal

SCOPES = ("trips:book", "payments:charge")

Session = MutableMapping[str, str]  # Stored on the server, one per browser.


class Assistant:
    """Holds no state between calls, so any process of the app can serve any request."""

    def __init__(self, agent: hopseal.Agent, travel_url: str, redirect_uri: str) -> None:
        self._agent = agent
        self._travel_url = travel_url
        self._redirect_uri = redirect_uri

    async def sign_in(self, session: Session) -> str:
        """Returns the authorization URL to redirect the browser to."""
        login = await hopseal.Chain.begin_login(
            self._agent, self._travel_url, redirect_uri=self._redirect_uri, scopes=SCOPES
        )
        session["login"] = login.saved
        return login.url

    async def callback(self, session: Session, url: str) -> hopseal.Chain:
        chain = await hopseal.Chain.finish_login(self._agent, session.pop("login", ""), url)
        session["chain"] = chain.save()
        return chain

    async def book(self, session: Session, wish: str) -> None:
        chain = self._resume_chain(session)
        await chain.send(self._travel_url, wish)
        session["chain"] = chain.save()

    async def notices(self, session: Session) -> AsyncIterator[hopseal.Notice]:
        """Yields the notice of each approval that the latest trip waits for, once, until its task ends."""
        seen_ids = set()
        async for pending in self._resume_chain(session).tasks[-1].follow():
            for notice in pending:
                if notice.approval_id not in seen_ids:
                    seen_ids.add(notice.approval_id)
                    yield notice

    async def outcome(self, session: Session) -> hopseal.a2a.Delegation:
        """Waits for the latest trip's `text` and `receipts`. Raises NotApproved or DelegationFailed."""
        return await self._resume_chain(session).tasks[-1].result()

    async def sign_out(self, session: Session) -> None:
        await self._resume_chain(session).end()
        del session["chain"]

    def _resume_chain(self, session: Session) -> hopseal.Chain:
        return hopseal.Chain.resume(self._agent, session.get("chain", ""))
