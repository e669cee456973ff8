"""`hopseal explain` and `hopseal config check`. Most cases run the command in this process, which is faster."""

import pytest
from typer.testing import CliRunner

from hopseal.wire.authorization_details import TYPES
from hopseal.wire.jose import PrivateKey
from hopseal_broker import files
from hopseal_broker.cli import app
from tests.support.processes import run_cli

CONFIG = '''issuer = "http://localhost:8400"
scopes = { book = "Book", charge = "Charge" }
agents.cron = { jwks_uri = "https://c.example/?key=hunter2", acts_alone = true, may_call = { pay = ["charge"] } }
[agents.app]
name = """\\
[agents.travel.may_call] \\
pay = []"""
jwks_file = "key.json"
redirect_uris = ["https://app.example/?key=hunter2"]
may_call = { travel = [
  "book", "charge",
], "pay" = ["book"] }  # hunter2
[agents.travel]
url = "https://travel.example"
jwks_file = "key.json"
[agents.travel.may_call]
"hotel.v2" = ["book"]
pay = ["charge"]
[agents."hotel.v2"]
url = "https://hotel.example"
jwks_file = "key.json"
may_call.pay = ["charge"]
[agents.pay]
url = "https://pay.example"
jwks_file = "key.json"
may_ask = { payment = "charge" }
'''


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files.write_jwks(tmp_path / "key.json", PrivateKey.generate())
    (tmp_path / "hopseal.toml").write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")
    return tmp_path / "hopseal.toml"


def invoke_explain(arguments):
    return CliRunner().invoke(app, ["explain", *arguments.split()])


@pytest.mark.parametrize(
    ("arguments", "expected", "lines"),
    [
        ("app pay --scope charge", "does not carry 'charge'", ['12: ], "pay" = ["book"] }']),
        ("app travel pay --scope book", "does not carry 'book'", ['18: pay = ["charge"]']),
        ("app travel --scope nope", "not under [scopes]", ["10: may_call = { travel = ["]),
        ("app travel hotel.v2 pay", "carries none", ['22: may_call.pay = ["charge"]', '17: "hotel.v2" = ["book"]']),
        ("app travel cron", "agents.cron needs a url", ["16: [agents.travel.may_call]"]),
        ("app pay travel", "belongs in agents.pay.may_call", ["23: [agents.pay]"]),
        ("app travel pay travel", "appears twice. No config can allow this", []),
        ("app pay --ask payment", "takes the scope charge", ['12: ], "pay" = ["book"] }', "26: may_ask"]),
        ("cron pay --ask payment", "no person to ask", ["3"]),
        *((f"app travel --ask {kind}", "may not ask", ["13: [agents.travel]"]) for kind in TYPES),
    ],
)
def test_rejection_names_its_config_lines(config_file, arguments, expected, lines):
    result = invoke_explain(arguments)
    rejection, *source_lines = result.output.partition("  NO ")[2].splitlines()
    assert result.exit_code == 1
    assert expected in rejection
    assert len(source_lines) == len(lines)
    assert all(
        actual.strip().startswith(f"hopseal.toml:{line}") for actual, line in zip(source_lines, lines, strict=True)
    )
    assert "hunter2" not in result.output


def test_an_allowed_path_and_one_that_cannot_start(config_file):
    result = run_cli("explain", "app", "travel", "pay", "--ask", "payment")
    assert result.stdout.startswith("Allowed: app → travel → pay")
    assert "travel cannot start a chain" in run_cli("explain", "travel", "pay", status=1).stdout
    for arguments, expected in [
        ("app", "at least two"),
        ("app x", "no agent 'x'"),
        ("app pay --ask x", "not an approval type"),
    ]:
        assert expected in str(invoke_explain(arguments).exception)


def test_check_lists_every_problem_and_no_false_one(config_file, monkeypatch):
    monkeypatch.setenv("HOPSEAL_TRUSTED_PROXIES", "10.0.0.1,proxy")
    config_file.write_text(
        'hop_seconds = 1\ndatabase = "postgresql://u:a@hunter2@h/d"\n'
        + CONFIG.replace('"https://travel.example"', '"travel.example"')
        .replace('"Charge"', "7")
        .replace('hotel.example"\njwks_file', 'hotel.example"\njwks_fil')
        .replace('pay.example"\njwks_file = "key.json"', 'pay.example"\njwks_file = "gone.json"')
        .replace("may_call.pay", "may_call.nobody")
        + '[notify]\nby_email = ["hunter2", "nope://hunter2/{email}"]\npeople."local|a" = ["nope://hunter2"]\n'
        + '[providers.corp]\nclient_secret_value = "hunter2"\n'
    )
    output = run_cli("config", "check", status=1).stderr
    assert sorted(line.split(": ")[0].strip() for line in output.splitlines()[1:]) == [
        "agents.hotel.v2.jwks_fil",
        "agents.hotel.v2.may_call.nobody",
        "agents.pay.jwks_file",
        "agents.travel.url",
        "database",
        "hop_seconds",
        "notify.by_email.0",
        "notify.by_email.1",
        "notify.people.local|a.0",
        "providers.corp.client_secret_value",
        "providers.corp.issuer",
        "scopes.charge",
        "secret_file",
        "trusted_proxies.1",
    ]
    assert "HOPSEAL_TRUSTED_PROXIES sets it" in output
    assert "hunter2" not in output


def test_check_reads_the_secret_and_creates_no_database(config_file):
    config_file.with_name("hopseal.secret").write_text("short")
    assert "at least 43" in str(CliRunner().invoke(app, ["config", "check"]).exception)
    config_file.with_name("hopseal.secret").write_text("x" * 43)
    assert "has no problems" in run_cli("config", "check").stdout
    assert not list(config_file.parent.glob("hopseal.db*"))


def test_check_warns_of_two_agents_with_one_key(config_file):
    config_file.with_name("hopseal.secret").write_text("x" * 43)
    result = CliRunner().invoke(app, ["config", "check"])
    assert result.exit_code == 0
    assert "agents.travel.jwks_file: agents.app has the same key" in result.stderr


def test_first_edge_without_the_scope_is_reported_as_correctable(config_file):
    config_file.write_text(CONFIG.replace('may_call = { pay = ["charge"] }', 'may_call = { pay = ["book"] }'))
    output = invoke_explain("cron pay --scope charge").output
    assert "No config can allow this" not in output
    assert "'charge'" in output
