"""Proxy selection and tunnelling. The proxy is on loopback and forwards nothing, and the resolver is a stub."""

import asyncio
import base64
import os
import ssl
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from hopseal.http import tunnel
from hopseal.http.client_factory import create_client
from hopseal.http.proxies import select_proxy
from hopseal.http.ssrf import NonPublicAddress, PublicTransport
from hopseal_broker.notifications.apprise_channel import AppriseChannel
from hopseal_broker.notifications.message import Message

PUBLIC_ADDRESS = "93.184.215.14"


def create_tls_contexts(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=push.test")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("push.test")]), critical=False)
    pem = serialization.Encoding.PEM
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    path.write_bytes(
        certificate + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    server_context, client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    server_context.load_cert_chain(path)
    client_context.load_verify_locations(cadata=certificate.decode())
    return server_context, client_context


@pytest.fixture
async def proxy(monkeypatch, tmp_path):
    """Records request heads. It also serves as the origin, directly and inside a tunnel."""
    server_context, client_context = create_tls_contexts(tmp_path / "server.pem")
    monkeypatch.setattr(tunnel, "get_tls_context", lambda: client_context)
    requests = []

    async def handle_connection(reader, writer):
        try:
            requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
            if requests[-1].startswith("CONNECT"):
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                await writer.start_tls(server_context)
                requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
            await reader.read()
        except OSError, asyncio.IncompleteReadError:
            requests.append("aborted")
        finally:
            writer.close()

    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("no_proxy", "internal.test,10.0.0.0/8")
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://user:password@{address}")
        yield SimpleNamespace(address=address, requests=requests)
        server.abort_clients()


def create_public_client(address):
    async def resolve_host(host):
        return [address]

    return create_client(PublicTransport(resolve_host))


async def test_only_loopback_and_no_proxy_hosts_bypass_the_proxy(proxy):
    async with create_client() as client:
        await client.get(f"http://{proxy.address}/direct")
        await client.get("http://provider.test/proxied")
    assert [request.split()[1] for request in proxy.requests] == ["/direct", "http://provider.test/proxied"]
    for host in ("localhost", "a.localhost", "[::1]", "127.0.0.2", "a.internal.test", "10.1.2.3"):
        assert select_proxy(httpx.URL(f"https://{host}/")) is None, host
    assert select_proxy(httpx.URL("https://notinternal.test/"))


async def test_tunnel_targets_the_checked_address_and_verifies_the_host_name(proxy):
    async with create_public_client(PUBLIC_ADDRESS) as client:
        assert (await client.get("https://push.test/send")).status_code == 200
        connect_request, tunnelled_request = proxy.requests
        with pytest.raises(httpx.ConnectError, match="Hostname mismatch"):
            await client.get("https://other.test/send")
    assert connect_request.startswith(f"CONNECT {PUBLIC_ADDRESS}:443 ")
    assert base64.b64encode(b"user:password").decode() in connect_request
    assert "Host: push.test" in tunnelled_request
    assert "Proxy-Authorization" not in tunnelled_request


async def test_private_address_is_rejected_before_the_proxy(proxy):
    async with create_public_client("10.0.0.1") as client:
        with pytest.raises(NonPublicAddress, match="not public"):
            await client.get("https://push.test/send")
    assert proxy.requests == []


async def test_invalid_proxy_url_error_omits_the_password(proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://user:password/x@127.0.0.1")
    async with create_client() as client:
        with pytest.raises(httpx.ProxyError, match="HTTPS_PROXY") as raised:
            await client.get("https://push.test/")
    assert "password" not in str(raised.value)


async def test_apprise_bypasses_the_proxy_for_loopback_only(proxy):
    channel = AppriseChannel(threads=1)
    for host in (proxy.address, "hooks.test"):
        await channel.send(f"json://{host}/hook", Message("Payments", "https://broker.test/inbox", 0))
    channel.close()
    assert [request.split()[1] for request in proxy.requests] == ["/hook", "http://hooks.test/hook"]
