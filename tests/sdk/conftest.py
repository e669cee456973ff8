from types import SimpleNamespace

import httpx
import pytest

from hopseal.a2a.server import push_notifications
from hopseal.http.ssrf import PublicTransport
from tests.support.a2a_harness import A2AHarness


@pytest.fixture
def a2a_harness(broker, provider):
    return A2AHarness(broker, provider)


@pytest.fixture
def mock_network(monkeypatch):
    """Route webhooks through a stub resolver and a mock transport, so that no request leaves the process."""

    async def resolve_host(host):
        return [mock_network.addresses.get(host, "93.184.215.14")]

    def record_request(request):
        mock_network.requests.append(request)
        return httpx.Response(307, headers={"Location": "https://inner.test/"})

    mock_network = SimpleNamespace(
        addresses={"inner.test": "10.0.0.7"}, requests=[], transport=httpx.MockTransport(record_request)
    )
    monkeypatch.setattr(
        push_notifications, "PublicTransport", lambda: PublicTransport(resolve_host, mock_network.transport)
    )
    return mock_network
