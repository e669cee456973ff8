"""The `hopseal` command, as an operator runs it."""

import asyncio
import json
import os
import shlex
import socket

import pytest
from typer.testing import CliRunner

import hopseal
from hopseal_broker import config
from hopseal_broker.cli import app
from hopseal_broker.errors import OperatorError
from hopseal_broker.server import process
from hopseal_broker.testing import Person
from tests.support.oauth_client import assert_success
from tests.support.processes import find_free_port, run_broker_command, run_cli, run_replica
from tests.support.sample_config import PAYMENT
from tests.support.signing import decode_claims


def invoke_cli(config_file, *arguments):
    """Runs a command in this process, which is faster than a subprocess, and returns its output and exception."""
    result = CliRunner().invoke(app, [*arguments, "--config", str(config_file)])
    return result.output + str(result.exception or "")


@pytest.fixture
def config_file(tmp_path):
    assert CliRunner().invoke(app, ["init", str(tmp_path)]).exit_code == 0
    return tmp_path / "hopseal.toml"


async def test_init_add_agent_serve_and_invite_end_to_end(tmp_path, monkeypatch):
    port = find_free_port()
    directory = tmp_path / "my broker"
    run_cli("init", directory, "--issuer", f"http://localhost:{port}")
    result = run_cli("agent", "add", "travel", "--url", "http://127.0.0.1:9001", cwd=directory)
    for line in result.stdout.splitlines():
        monkeypatch.setenv(*shlex.split(line)[1].split("=", 1))
    assert {path.stat().st_mode & 0o777 for path in (directory / "hopseal.secret", directory / "keys/travel.pem")} == {
        0o600
    }
    assert "# hop_seconds" in (directory / "hopseal.toml").read_text()
    agent = hopseal.Agent.from_env()
    assert agent.url == config.load(directory / "hopseal.toml").agents["travel"].url == "http://127.0.0.1:9001"
    await agent.aclose()

    async with run_replica(directory / "hopseal.toml", "--workers", "2", port=port):
        environment = os.environ | {"HOPSEAL_CONFIG": str(directory / "hopseal.toml")}
        invite_url = run_cli("user", "invite", "alice", env=environment).stdout
        alice = Person(f"http://localhost:{port}")
        await alice.enrol(invite_url.strip())
        assert await alice.inbox() == []
        await alice.aclose()
    assert (
        "has a passkey" in run_cli("--config", directory / "hopseal.toml", "user", "invite", "alice", status=1).stderr
    )


def test_failed_command_changes_no_file(tmp_path):
    assert "host name" in run_cli("init", tmp_path, "--issuer", "http://127.0.0.1:8400", status=1).stderr
    assert "hopseal init" in run_cli("serve", cwd=tmp_path, status=1).stderr
    run_cli("init", tmp_path)
    run_cli("agent", "add", "app", cwd=tmp_path)
    original_files = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for arguments, expected in [
        (("init", "."), "never overwrites"),
        (("agent", "add", "app"), "already has agents.app"),
        (("agent", "add", "../app"), "an ID is 1 to 64"),
        (("agent", "add", "pay", "--url", "http://localhost:9000"), "shares the issuer's host name"),
    ]:
        assert expected in run_cli(*arguments, cwd=tmp_path, status=1).stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == original_files


async def test_wrong_or_missing_secret_prevents_startup(broker):
    secret = broker.config_file.with_name("hopseal.secret")
    secret.write_text("x" * 43)
    assert "is not the secret of this database" in (await run_broker_command(broker, "serve", status=1)).stderr
    assert secret.read_text() == "x" * 43
    secret.unlink()
    assert "Restore it" in (await run_broker_command(broker, "serve", status=1)).stderr
    assert not secret.exists()


@pytest.mark.both_databases
async def test_chain_list_and_show(oauth, alice, broker):
    chain = await oauth.create_chain()
    chain_id = decode_claims(chain["travel"])["txn"]
    payment = PAYMENT | {"payee": {"id": "1", "name": "[red]Hotel"}}
    assert_success(await oauth.redeem(await oauth.get_approval_token(alice, payment, chain=chain), payment))
    assert_success(await oauth.revoke("booking", chain["payments"]))

    (chain_report,) = json.loads((await run_broker_command(broker, "chain", "list", "--json")).stdout)
    assert (chain_report["id"], chain_report["principal"], chain_report["state"]) == (chain_id, "corp|alice", "live")
    tree = (await run_broker_command(broker, "chain", "show", chain_id)).stdout.splitlines()
    assert tree[1:5] == [
        "└─ lease of app [payments:charge trips:book] (live)",
        "   └─ hop app → travel [payments:charge trips:book] (live)",
        "      └─ hop travel → booking [payments:charge trips:book] (live)",
        "         └─ hop booking → payments [payments:charge] (revoked)",
    ]
    assert tree[5].endswith("(redeemed): 412.50 EUR to '[red]Hotel', ID '1'")
    assert "no chain 'nope'" in (await run_broker_command(broker, "chain", "show", "nope", status=1)).stderr


async def test_chain_is_found_by_approval_id_and_unknown_names_are_reported(oauth, alice, broker):
    chain = await oauth.create_chain()
    chain_id = decode_claims(chain["travel"])["txn"]
    assert_success(await oauth.redeem(await oauth.get_approval_token(alice, PAYMENT, chain=chain), PAYMENT))
    audit_output = await asyncio.to_thread(invoke_cli, broker.config_file, "audit", "--chain", chain_id, "--json")
    (approval_id,) = {json.loads(line).get("approval_id") for line in audit_output.splitlines()} - {None}
    for arguments, expected in [
        (("chain", "show", approval_id), f"chain {chain_id} for corp|alice"),
        (("chain", "revoke", approval_id), f"Pass its chain ID: {chain_id}"),
        (("audit", "--chain", chain_id[:-1]), "There is no chain"),
        (("audit", "--agent", "travl"), "no agent travl"),
        (("audit", "--user", "alicia"), "no record of user local|alicia"),
        (("chain", "list", "--user", "alicia"), "no record of user local|alicia"),
        (("chain", "revoke", chain_id), "Chains revoked: 1."),
        (("chain", "revoke", chain_id), "Chains revoked: 0. It was revoked already."),
    ]:
        assert expected in await asyncio.to_thread(invoke_cli, broker.config_file, *arguments)


def test_revocation_commands_do_not_create_a_database(config_file):
    database = config_file.with_name("hopseal.db")
    for arguments in ("chain revoke --all", "user disable alice", "key rotate --now", "chain list"):
        assert "There is no database" in invoke_cli(config_file, *arguments.split())
    for arguments in ("user invite alice --reset", "user list", "agent list"):
        assert "There is no database" in invoke_cli(config_file, *arguments.split())
    assert not database.exists()
    database.touch()
    assert "The database is empty" in invoke_cli(config_file, "chain", "revoke", "--all")
    assert "/enrol#" in invoke_cli(config_file, "user", "invite", "alice")


def test_unavailable_database_error_has_a_hint_and_no_password(config_file, monkeypatch):
    with socket.socket() as unconnected_socket:
        unconnected_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv(
            "HOPSEAL_DATABASE", f"postgresql://u:hunter2@127.0.0.1:{unconnected_socket.getsockname()[1]}/d"
        )
        error = invoke_cli(config_file, "chain", "list")
    assert "See that PostgreSQL runs" in error
    assert "hunter2" not in error


def test_port_in_use_is_reported_before_the_broker_starts():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(OperatorError, match=f"Cannot listen on 127.0.0.1 port {port}: .* another --port"):
            process.run_server(None, None, "", host="127.0.0.1", port=port, workers=1)


@pytest.mark.parametrize(
    ("config_suffix", "metadata_suffix", "expected"),
    [("/", "", "must lose its final slash"), ("", "/", "must end in a slash"), ("/", "/", "has no problems")],
)
def test_check_compares_a_providers_issuer_with_its_metadata(
    config_file, provider, config_suffix, metadata_suffix, expected
):
    provider.metadata["issuer"] = f"{provider.issuer}{metadata_suffix}"
    config_file.write_text(f'{config_file.read_text()}[providers.corp]\nissuer = "{provider.issuer}{config_suffix}"\n')
    assert expected in invoke_cli(config_file, "config", "check", "--providers")
