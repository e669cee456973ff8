"""SSRF protection and the limits on fetched documents. The resolver and the transport are stubs, so nothing is sent."""

import httpx
import pytest

from hopseal.http.client_factory import select_client
from hopseal.http.responses import FetchError, fetch_json
from hopseal.http.ssrf import NonPublicAddress, PublicTransport

PUBLIC_ADDRESS = "93.184.215.14"


def create_stub_client(addresses, requests, response=None):
    async def resolve_host(host):
        return addresses

    def handle_request(request):
        requests.append(request)
        return response or httpx.Response(200, json={})

    return httpx.AsyncClient(transport=PublicTransport(resolve_host, httpx.MockTransport(handle_request)))


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.0.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1", "0.0.0.0", "224.0.0.1"),
        *("::1", "fd00::1", "fe80::1", "fec0::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::10.0.0.1"),
    ],
)
async def test_host_with_any_non_public_address_is_rejected(address):
    requests = []
    with pytest.raises(NonPublicAddress, match="not public"):
        await create_stub_client([PUBLIC_ADDRESS, address], requests).get("https://keys.test/")
    assert requests == []


async def test_request_is_sent_to_the_validated_address():
    requests = []
    await create_stub_client([PUBLIC_ADDRESS], requests).get("https://keys.test/jwks")
    (request,) = requests
    assert str(request.url) == f"https://{PUBLIC_ADDRESS}/jwks"
    assert request.headers["Host"] == request.extensions["sni_hostname"] == "keys.test"


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (httpx.Response(302, headers={"Location": "https://elsewhere.test/"}), "answered 302"),
        (httpx.Response(200, content=b" " * 300_000), "more than"),
        (httpx.Response(200, content=b"[]"), "JSON object"),
        *(
            (httpx.Response(200, content=b'{"a":' * depth + b"1" + b"}" * depth), "more than 32 deep")
            for depth in (33, 40_000)
        ),
        (httpx.Response(200, content=b"[" * 250_000), "more than 32 deep"),
    ],
)
async def test_fetch_json_rejects_redirects_and_invalid_bodies(response, reason):
    requests = []
    with pytest.raises(FetchError, match=reason):
        await fetch_json(create_stub_client([PUBLIC_ADDRESS], requests, response), "https://keys.test/")
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("url", "issuer", "expected"),
    [
        ("https://keys.test/", None, "public"),
        ("https://internal.test/", None, "unrestricted"),
        ("http://internal.test/", None, "public"),
        ("http://localhost:1/", None, "unrestricted"),
        ("http://localhost:1/", "https://idp.test/tenant", "public"),
        ("https://idp.test/keys", "https://idp.test/tenant", "unrestricted"),
        ("https://idp.test:444/keys", "https://idp.test/tenant", "public"),
    ],
)
def test_only_an_allowed_host_gets_the_unrestricted_client(url, issuer, expected):
    assert select_client(url, ["internal.test"], "unrestricted", "public", issuer=issuer) == expected
