"""The error for each common misconfiguration names its cause and how to fix it."""

import sys
import time
from types import SimpleNamespace

import pytest

import hopseal
from tests.support.a2a_harness import ScriptedExecutor, build_card, complete_task, full_mesh_config

pytestmark = full_mesh_config

BROKER_HINT = "`hopseal serve` is running, and that HOPSEAL_ISSUER is its issuer exactly"
CALLEE_HINT = "Check that the agent is running there, and read its log"


@pytest.fixture(autouse=True)
def disable_retries(monkeypatch):
    monkeypatch.setattr("hopseal.client.broker_client.RETRY_DELAYS", ())


@pytest.fixture
async def create_misconfigured_agent(broker):
    """A factory for a registered agent with some of its settings overridden."""

    def create_agent(name, **overrides):
        settings = {"issuer": broker.issuer, "agent_id": name, "key": broker.keys[name], "url": broker.url(name)}
        agents.append(hopseal.Agent(**settings | overrides))
        return agents[-1]

    agents = []
    yield create_agent
    for agent in agents:
        await agent.aclose()


@pytest.fixture
def set_clock(monkeypatch):
    """Offsets the clock of the given modules only, because the broker and the agents share one process."""

    def set_offset(seconds, *modules):
        for module in modules:
            monkeypatch.setattr(f"hopseal.{module}.time", SimpleNamespace(time=lambda: time.time() + seconds))

    return set_offset


async def start_chain(a2a_harness, agent, url=None):
    return await hopseal.Chain.from_provider(
        agent, url or a2a_harness.url("travel"), a2a_harness.provider.issue_token("alice")
    )


async def host_agent(a2a_harness, name, agent):
    await a2a_harness.broker.host(name, hopseal.a2a.serve(agent, build_card(), ScriptedExecutor(complete_task)))


async def get_error_message(awaitable, error_class):
    with pytest.raises(error_class) as raised:
        await awaitable
    assert "eyJ" not in str(raised.value)  # The prefix of every JWT.
    return str(raised.value)


async def test_unregistered_key_is_reported(a2a_harness, create_misconfigured_agent):
    message = await get_error_message(
        start_chain(a2a_harness, create_misconfigured_agent("app", key=hopseal.PrivateKey.generate())),
        hopseal.BrokerError,
    )
    assert "signed with an unknown key; sign it with a key registered for app (HOPSEAL_KEY_FILE)" in message

    await host_agent(a2a_harness, "travel", create_misconfigured_agent("travel", key=hopseal.PrivateKey.generate()))
    message = await get_error_message(a2a_harness.send("travel"), hopseal.DelegationFailed)
    assert "is not signed with that agent's registered key. Check its HOPSEAL_KEY_FILE." in message


async def test_unregistered_agent_is_reported(a2a_harness, create_misconfigured_agent, caplog):
    message = await get_error_message(
        start_chain(a2a_harness, create_misconfigured_agent("app", agent_id="ap")), hopseal.BrokerError
    )
    assert "No agent has the ID 'ap'. Register it with `hopseal agent add`" in message

    await host_agent(a2a_harness, "travel", create_misconfigured_agent("travel", agent_id="travle"))
    await a2a_harness.send("travel")
    assert any("No revocation feed" in line and "No agent has the ID 'travle'" in line for line in caplog.messages)


async def test_missing_edge_is_reported(a2a_harness, broker):
    message = await get_error_message(
        start_chain(a2a_harness, broker.agent("app"), a2a_harness.url("mallory")), hopseal.BrokerError
    )
    assert "app may not call 'mallory'" in message
    assert "agents.app.may_call" in message


async def test_trailing_slash_in_issuer_is_reported(a2a_harness, broker, create_misconfigured_agent, caplog):
    expected = f"its issuer is '{broker.issuer}', but this agent is set to '{broker.issuer}/'"
    message = await get_error_message(
        start_chain(a2a_harness, create_misconfigured_agent("app", issuer=f"{broker.issuer}/")),
        hopseal.BrokerUnavailable,
    )
    assert expected in message
    assert BROKER_HINT in message

    await host_agent(a2a_harness, "travel", create_misconfigured_agent("travel", issuer=f"{broker.issuer}/"))
    assert CALLEE_HINT in await get_error_message(a2a_harness.send("travel"), hopseal.DelegationFailed)
    assert any(expected in line and BROKER_HINT in line for line in caplog.messages)


async def test_trailing_slash_in_agent_url_is_reported(a2a_harness, broker, create_misconfigured_agent):
    url = a2a_harness.url("travel")
    message = await get_error_message(start_chain(a2a_harness, broker.agent("app"), f"{url}/"), hopseal.BrokerError)
    assert f"URLs match exactly: use '{url}'" in message

    await host_agent(a2a_harness, "travel", create_misconfigured_agent("travel", url=f"{url}/"))
    message = (await get_error_message(a2a_harness.send("travel"), hopseal.DelegationFailed)).replace("\\", "")
    assert f"{url}, not {url}/. An agent's HOPSEAL_AGENT_URL must be its url in the broker's config, exactly" in message


async def test_clock_skew_is_reported(a2a_harness, broker, set_clock):
    # A clock 30 s slow passes the broker's checks, and fails the SDK's own.
    for seconds in (600, -600, -30):
        set_clock(seconds, "client.broker_client", "chain", "wire.dpop")
        assert "check the clocks" in await get_error_message(
            start_chain(a2a_harness, broker.agent("app")), hopseal.HopsealError
        )
    set_clock(0, "client.broker_client", "chain", "wire.dpop")

    await a2a_harness.serve_agent("travel", complete_task)
    for seconds in (600, 90, -600):
        set_clock(seconds, "server.verifier")
        message = await get_error_message(a2a_harness.send("travel"), hopseal.DelegationFailed)
        assert message.startswith(f"{a2a_harness.url('travel')} rejected the call")
        assert message.endswith("check the clocks.\"'")


async def test_unavailable_callee_or_broker_is_reported(a2a_harness, broker, create_misconfigured_agent):
    message = await get_error_message(a2a_harness.send("travel"), hopseal.DelegationFailed)
    assert "did not answer" in message
    assert CALLEE_HINT in message

    async with broker.stopped():
        for agent in (
            broker.agent("app"),
            create_misconfigured_agent("app"),
        ):  # Only the first has cached the metadata.
            message = await get_error_message(start_chain(a2a_harness, agent), hopseal.BrokerUnavailable)
            assert f"The broker at {broker.issuer} is unavailable" in message
            assert BROKER_HINT in message


def test_float_amount_is_rejected():
    with pytest.raises(ValueError, match=r"a decimal string such as '412\.50', not float"):
        hopseal.Payment(18.0, "EUR", payee=hopseal.Payee(id="shop-1", name="Bookshop"))


async def test_missing_may_ask_is_logged(a2a_harness, caplog):
    await a2a_harness.serve_agent("travel", a2a_harness.pay)
    chain = await a2a_harness.start_chain("travel")
    task = await chain.send(a2a_harness.url("travel"), "Pay")
    assert f"Its log has the cause, under chain {chain.id}" in await get_error_message(
        task.result(), hopseal.DelegationFailed
    )
    assert f"The agent failed in chain {chain.id}" in caplog.text
    assert "Add payment to agents.travel.may_ask" in caplog.text


def test_missing_a2a_extra_is_reported(monkeypatch):
    monkeypatch.delitem(sys.modules, "hopseal.a2a")
    monkeypatch.setitem(sys.modules, "sse_starlette", None)
    with pytest.raises(ImportError, match=r'needs the `a2a` extra.*pip install "\./sdk\[a2a\]"'):
        import hopseal.a2a  # noqa: F401
