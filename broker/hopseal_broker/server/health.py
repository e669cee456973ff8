"""The liveness and readiness endpoints."""

from starlette.requests import Request

from hopseal_broker.errors import OAuthError, TemporarilyUnavailable
from hopseal_broker.oauth.pipeline import Endpoint
from hopseal_broker.oauth.request import ResponseBody


class LivenessEndpoint(Endpoint):
    """Fails only if a background task has stopped. A restart would not fix a database outage, so that is ignored."""

    methods = ("GET", "HEAD")

    def record_error(self, oauth_error: OAuthError) -> None:
        """Records nothing, because a failed health check is not a rejected request."""

    async def handle_request(self, http: Request) -> ResponseBody:
        if self.broker.background_tasks.has_stopped_task():
            raise TemporarilyUnavailable("A background task has stopped. Restart the broker.")
        return {"status": "live"}


class ReadinessEndpoint(LivenessEndpoint):
    """Also fails during shutdown, and while the database is not writable."""

    async def handle_request(self, http: Request) -> ResponseBody:
        await super().handle_request(http)
        if self.broker.store.watchers.is_draining:
            raise TemporarilyUnavailable("This replica is shutting down.")
        await self.broker.store.require_writable()
        return {"status": "ready"}
