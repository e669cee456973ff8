import pytest

from hopseal.http.ssrf import PublicTransport
from hopseal_broker.notifications import dispatcher
from hopseal_broker.testing.loopback import bind_socket, serve_app
from tests.broker.notifications.support import PUBLIC_ADDRESS, LoopbackTransport, PushReceiver


@pytest.fixture
async def receiver(monkeypatch):
    receiver, bound = PushReceiver(), bind_socket()
    receiver.port = bound.getsockname()[1]
    receiver.transport = LoopbackTransport(receiver.port)
    receiver.dns_records = {}

    async def resolve(host):
        return receiver.dns_records.get(host, [PUBLIC_ADDRESS])

    monkeypatch.setattr(
        "hopseal_broker.broker.services.PublicTransport", lambda: PublicTransport(resolve, receiver.transport)
    )
    monkeypatch.setattr(dispatcher, "FIRST_RETRY_SECONDS", 0.02)
    async with serve_app(receiver, bound):
        yield receiver


@pytest.fixture
def notify():
    return {}


@pytest.fixture
def settings(settings, receiver, notify):
    return settings | {"notify": notify}
