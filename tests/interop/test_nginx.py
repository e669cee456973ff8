"""A broker whose issuer has a path, behind real nginx with TLS, on examples/deploy/nginx.conf."""

import asyncio
import contextlib
import datetime
import os
import shutil
import ssl
from pathlib import Path

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from playwright.async_api import expect

from hopseal.http.responses import get_tls_context
from hopseal_broker.store.engine import change_events
from hopseal_broker.testing import LocalBroker, Person
from tests.interop.openid_client import OpenIdClient, run_process
from tests.support.browser import click_button, enrol
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.processes import find_free_port
from tests.support.signing import decode_claims

EXAMPLE = Path(__file__).parents[2] / "examples" / "deploy" / "nginx.conf"
# What a system's own nginx.conf supplies, with every file in one directory so that any user can run it.
MAIN_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    include hopseal.conf;
}
"""


def write_certificate(directory):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=localhost")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem = serialization.Encoding.PEM
    (directory / "tls.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (directory / "tls.key").write_bytes(private)


def render_example_config(*, port, broker_port, strips_prefix):
    text = EXAMPLE.read_text(encoding="utf-8")
    for original, replacement in {
        "server 127.0.0.1:8400;": f"server 127.0.0.1:{broker_port};",
        "listen 443 ": f"listen 127.0.0.1:{port} ",
        "server_name broker.example.com;": "server_name localhost;",
        "/etc/ssl/certs/broker.pem": "tls.pem",
        "/etc/ssl/private/broker.key": "tls.key",
        "proxy_pass http://hopseal;": "proxy_pass http://hopseal/;" if strips_prefix else "proxy_pass http://hopseal;",
    }.items():
        assert original in text
        text = text.replace(original, replacement, 1)
    return text


@pytest.fixture(scope="session")
def nginx():
    executable = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    return executable or pytest.skip("nginx is not installed: it is neither on PATH nor in /usr/sbin")


@pytest.fixture(params=["prefix passed on", "prefix stripped"])
async def broker(request, nginx, tmp_path, settings, monkeypatch):
    port = find_free_port()
    write_certificate(tmp_path)
    for variable in ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"):
        monkeypatch.setenv(variable, str(tmp_path / "tls.pem"))
    get_tls_context.cache_clear()  # The cached context predates SSL_CERT_FILE.
    request.addfinalizer(get_tls_context.cache_clear)
    async with LocalBroker(tmp_path, issuer=f"https://localhost:{port}/hopseal", **settings) as broker:
        server_config = render_example_config(
            port=port, broker_port=broker.port, strips_prefix=request.param == "prefix stripped"
        )
        (tmp_path / "hopseal.conf").write_text(server_config, encoding="utf-8")
        (tmp_path / "nginx.conf").write_text(MAIN_CONFIG)
        async with run_process(nginx, "-p", tmp_path, "-c", tmp_path / "nginx.conf", "-e", "stderr") as proxy:
            async with httpx.AsyncClient() as http:
                while not await is_ready(http, broker):
                    assert proxy.returncode is None, "nginx did not start. Its stderr has the cause."
                    await asyncio.sleep(0.01)
            yield broker


async def is_ready(http, broker):
    with contextlib.suppress(httpx.ConnectError):
        return (await http.get(broker.config.url("/health/ready"))).raise_for_status()


@pytest.fixture
async def alice(broker):
    transport = httpx.AsyncHTTPTransport(verify=ssl.create_default_context())
    async with Person(broker.issuer, transport=transport) as alice:
        await alice.enrol(await broker.invite("corp|alice"))
        yield alice


async def test_agents_discover_prove_and_long_poll_through_the_proxy(node, broker, oauth, alice, monkeypatch):
    async with OpenIdClient.launch(node, broker) as openid_client:
        metadata = await openid_client.discover("app", "oauth2")
        assert openid_client.traffic == [("/.well-known/oauth-authorization-server/hopseal", 200)]
        assert await openid_client.discover("app", "oidc") == metadata
        assert openid_client.traffic == [("/hopseal/.well-known/openid-configuration", 200)]
        urls = [url for name, url in metadata.items() if name.endswith(("_endpoint", "_uri"))]
        assert {url.rpartition("/")[0] for url in urls} == {broker.issuer}
        hop = await openid_client("app", "verify", (await openid_client.start_chain(alice))["access_token"], "at+jwt")
        assert (hop["iss"], hop["sub"]) == (broker.issuer, "corp|alice")

    # htu must be the public URL, not the one that the proxy forwards to.
    for htu in (f"{alice.origin}/token", f"http://127.0.0.1:{broker.port}/hopseal/token"):
        assert_oauth_error(await oauth.start(proof=oauth.build_proof("app", htu=htu)), "invalid_dpop_proof", "htu")

    approval, watchers, poll_started = await oauth.create_approval(), broker.broker.store.watchers, asyncio.Event()
    topic, watch = change_events.build_approval_topic(decode_claims(approval["notice"])["approval_id"]), watchers.watch

    def watch_and_signal(*topics):
        if topic in topics:
            poll_started.set()
        return watch(*topics)

    monkeypatch.setattr(watchers, "watch", watch_and_signal)
    poll = asyncio.create_task(oauth.poll(approval, wait=30))
    await poll_started.wait()
    await alice.approve(approval["url"])
    receipt = assert_success(await oauth.redeem(assert_success(await poll)["access_token"]))["receipt"]
    assert decode_claims(receipt)["iss"] == broker.issuer


@pytest.mark.browser(ignore_https_errors=True)
async def test_a_user_enrols_signs_in_and_approves_from_a_live_inbox(broker, oauth, page):
    await enrol(page, broker)
    await click_button(page, "Sign out")
    # Create the approval after the stream opens, so that only the stream can have delivered it.
    async with page.expect_response(broker.config.url("/inbox/events")):
        await click_button(page, "Sign in")
    (cookie,) = await page.context.cookies()
    assert (cookie["name"], cookie["path"], cookie["secure"]) == ("__Secure-hopseal-sign-in", "/hopseal/", True)

    approval = await oauth.create_approval()
    await page.get_by_role("link", name="412.50 EUR").click()
    await expect(page).to_have_url(approval["url"])
    await click_button(page, "Approve")
    assert_success(await oauth.redeem(assert_success(await oauth.poll(approval, wait=30))["access_token"]))
    await expect(page.get_by_text("Approved and used")).to_be_visible()
