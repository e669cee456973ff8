"""Importing the SDK, configuring an `Agent`, and its requests to the broker."""

import json
import subprocess
import sys
from urllib.parse import parse_qs

import httpx
import pytest

import hopseal


def test_the_sdk_imports_without_a2a_sdk_or_starlette():
    script = """
import sys
sys.modules.update(dict.fromkeys(["a2a", "starlette", "fastapi"]))
import hopseal
assert "httpx" not in sys.modules
assert all(getattr(hopseal, name) for name in hopseal.__all__)
hopseal.a2a
"""
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert stderr.endswith('needs the `a2a` extra. In a clone of Hopseal, run: pip install "./sdk[a2a]"\n')


def test_help_and_signatures_work_without_optional_dependencies():
    script = """
import inspect, sys
sys.modules.update(dict.fromkeys(["a2a", "starlette", "sse_starlette", "fastapi", "sqlalchemy"]))
import hopseal
help(hopseal)
for function in (hopseal.Chain.send, hopseal.Caller.delegate, hopseal.DatabaseStateStore):
    inspect.signature(function)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "class Chain" in result.stdout
    assert "Send a message to an A2A agent" in result.stdout


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("HOPSEAL_AGENT_ID", "", "Set HOPSEAL_AGENT_ID"),
        ("HOPSEAL_KEY_FILE", "missing.pem", "names no readable file"),
        ("HOPSEAL_KEY_FILE", __file__, "is not an unencrypted private key"),
        ("HOPSEAL_ISSUER", "http://broker.test", "HOPSEAL_ISSUER must be https"),
        ("HOPSEAL_AGENT_URL", "travel", "HOPSEAL_AGENT_URL is not an absolute"),
    ],
    ids=["unset", "no file", "no key", "http", "no URL"],
)
def test_from_env_error_names_the_variable_and_gives_a_hint(monkeypatch, tmp_path, name, value, reason):
    (tmp_path / "key.pem").write_bytes(hopseal.PrivateKey.generate().to_pem())
    monkeypatch.setenv("HOPSEAL_ISSUER", "https://broker.test")
    monkeypatch.setenv("HOPSEAL_AGENT_ID", "travel")
    monkeypatch.setenv("HOPSEAL_KEY_FILE", str(tmp_path / "key.pem"))
    assert repr(hopseal.Agent.from_env()) == "<Agent travel of https://broker.test>"
    monkeypatch.setenv(name, value)
    with pytest.raises(hopseal.HopsealError, match=f"{reason}.*hopseal agent add"):
        hopseal.Agent.from_env()


def test_caller_raises_outside_an_authenticated_request():
    with pytest.raises(hopseal.NoCaller, match=r"hopseal\.a2a\.serve"):
        hopseal.caller()


async def test_issuer_must_match_exactly(broker):
    agent = hopseal.Agent(issuer=f"{broker.issuer}/", agent_id="app", key=broker.keys["app"])
    with pytest.raises(hopseal.BrokerUnavailable, match=f"its issuer is '{broker.issuer}'"):
        await agent._broker.get_endpoint_url("token_endpoint")
    await agent.aclose()


@pytest.mark.parametrize(
    ("failure", "is_retried"),
    [(httpx.Response(503), True), (httpx.ConnectError("refused"), True), (httpx.ReadError("lost"), False)],
    ids=["503", "no connection", "lost response"],
)
async def test_chain_start_is_retried_only_if_it_cannot_have_taken_effect(
    a2a_harness, monkeypatch, failure, is_retried
):
    send, attempts = httpx.AsyncClient.send, []

    async def send_with_failure(self, request, **options):
        if request.method == "POST":
            attempts.append((request.headers["DPoP"], parse_qs(request.content.decode())["client_assertion"][0]))
            if len(attempts) == 1 and isinstance(failure, Exception):
                raise failure
            if len(attempts) == 1:
                return failure
        return await send(self, request, **options)

    monkeypatch.setattr(httpx.AsyncClient, "send", send_with_failure)
    if is_retried:
        assert (await a2a_harness.start_chain("travel")).principal == "corp|alice"
        assert len({*attempts[0], *attempts[1]}) == 4
    else:
        with pytest.raises(hopseal.BrokerUnavailable, match="ReadError"):
            await a2a_harness.start_chain("travel")
        assert len(attempts) == 1


async def test_empty_scopes_are_rejected(a2a_harness):
    with pytest.raises(ValueError, match="scopes is empty"):
        (await a2a_harness.start_chain("travel")).auth(a2a_harness.url("travel"), scopes=set())


async def test_registered_key_may_have_a_custom_kid(a2a_harness, broker, tmp_path):
    async with broker.stopped():
        jwk = broker.keys["app"].to_public_jwk() | {"kid": "app-2027"}
        (tmp_path / "keys/app.jwks.json").write_text(json.dumps({"keys": [jwk]}))
    assert (await a2a_harness.start_chain("travel")).principal == "corp|alice"


@pytest.mark.broker(dpop_nonces=True, agents={"app": {"acts_alone": True}})
async def test_agent_acting_alone_retries_with_the_dpop_nonce(broker):
    assert (await hopseal.Chain.alone(broker.agent("app"), broker.url("travel"))).principal == "agent|app"
