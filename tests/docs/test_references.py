"""Checks the documented config keys and commands against the config model and the CLI."""

import itertools
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import tomlkit
import typer
from pydantic import BaseModel

from hopseal.wire.jose import PrivateKey
from hopseal_broker import config, files
from hopseal_broker.cli import app
from hopseal_broker.rules.policy import Agent, Connection

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
TABLES = {
    "agents": ("`[agents.ID]`", Agent),
    "providers": ("`[providers.NAME]`", config.Provider),
    "notify": ("`[notify]`", config.Notify),
    "connections": ("`[connections.NAME]`", Connection),
}
FENCE = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# `hopseal` in command position: at the start of a line or after an operator, following any variable assignments.
HOPSEAL_COMMAND = re.compile(r"(?:^\$?|[;&|(])\s*(?:\w+=\S+\s+)*(?:\S*/)?hopseal +(?=(.*))")


def read_sections(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return {part.partition("\n")[0]: part for part in re.split(r"^#+ ", text, flags=re.MULTILINE)}


def parse_table_rows(text):
    """Returns the cells of each table row whose first cell is code."""
    return [re.split(r" \| ", line.strip("| ")) for line in text.splitlines() if line.startswith("| `")]


def iter_code_blocks(*languages):
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for fence in FENCE.finditer(text):
            if fence[1] in languages:
                line = text.count("\n", 0, fence.start()) + 1
                yield f"{page.relative_to(ROOT)}:{line}", fence[2]


def format_default(field):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple | frozenset | dict):
        return ", ".join(sorted(value)) or "none"
    return "none" if value is None or isinstance(value, BaseModel) else str(value)


@pytest.mark.parametrize(("heading", "model"), [("Top level", config.Config), *TABLES.values()])
def test_the_config_reference_has_each_key_with_its_default(heading, model):
    listed = parse_table_rows(read_sections("config.md")[heading])
    documented = [(key.strip("`"), default.replace("`", "")) for key, default, _ in listed]
    actual = [
        (key, format_default(field))
        for key, field in model.model_fields.items()
        if not (model is config.Config and key in TABLES)
    ]
    assert sorted(documented) == sorted(actual)


def test_the_config_reference_has_each_table_and_no_other():
    documented = {match[1] for heading in read_sections("config.md") if (match := re.match(r"`\[(\w+)", heading))}
    actual = {key for key, field in config.Config.model_fields.items() if contains_model(field.annotation)}
    assert documented == actual == TABLES.keys()


def contains_model(annotation):
    type_arguments = getattr(annotation, "__args__", ())
    return any(map(contains_model, type_arguments)) or (
        isinstance(annotation, type) and issubclass(annotation, BaseModel)
    )


def walk_commands(command, name="hopseal"):
    yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from walk_commands(subcommand, f"{name} {word}")


def test_the_command_reference_has_each_command_with_its_options():
    documented = {
        re.match(r"`(hopseal(?: [a-z-]+)*)", usage)[1]: set(re.findall(r"--[a-z-]+", usage))
        for usage, _ in parse_table_rows(read_sections("cli.md")["The command line"])
    }
    actual = {
        # The page says once that commands take --config.
        name: {option for parameter in command.params for option in parameter.opts if option[0] == "-"} - {"--config"}
        for name, command in walk_commands(typer.main.get_command(app))
        if not hasattr(command, "commands")
    }
    assert documented == actual


def complete_fragment(fragment):
    """Adds an issuer and any referenced but undefined tables to `fragment`, without changing its values."""
    agents, scopes = fragment.setdefault("agents", {}), fragment.setdefault("scopes", {})
    for agent in list(agents.values()):
        for callee, edge_scopes in agent.get("may_call", {}).items():
            agents.setdefault(callee, {}).setdefault("url", f"https://{callee}.test")
            scopes |= dict.fromkeys(edge_scopes, "A scope") | scopes
        scopes |= dict.fromkeys(agent.get("may_ask", {}).values(), "A scope") | scopes
        for name in agent.get("starts_from", {}):
            fragment.setdefault("providers", {}).setdefault(name, {"issuer": f"https://{name}.test"})
    for agent in agents.values():
        if agent.keys().isdisjoint({"jwks_file", "jwks_uri"}):
            agent["jwks_uri"] = "https://keys.test"
    return {"issuer": "https://broker.test"} | fragment


@pytest.mark.parametrize("text", [pytest.param(text, id=location) for location, text in iter_code_blocks("toml")])
def test_a_toml_block_loads(text, tmp_path):
    values = tomllib.loads(text)
    if "issuer" not in values:
        text = tomlkit.dumps(complete_fragment(values))
    for key, name in set(re.findall(r'(jwks|client_secret)_file = "([^"]+)"', text)):
        assert not Path(name).is_absolute()
        if key == "jwks":
            files.write_jwks(tmp_path / name, PrivateKey.generate())
        else:
            files.write_private(tmp_path / name, b"secret")
    loaded = config.parse(text, tmp_path / "hopseal.toml", environment=False)
    assert loaded.model_fields_set >= values.keys()


def iter_invocations(text):
    for line in text.replace("\\\n", " ").splitlines():
        for argument_text in HOPSEAL_COMMAND.findall(line):
            lexer = shlex.shlex(re.sub(r" \d>", " >", argument_text), posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            yield list(itertools.takewhile(lambda word: word[:1] not in tuple("();<>|&"), lexer))


def test_commands_are_found_wherever_a_shell_would_run_them():
    text = """$ A=1 .venv/bin/hopseal one 'a|b' && hopseal two 2> out  # hopseal no
eval "$(hopseal three \\
  --four)"
pg_dump -U hopseal -Fc hopseal"""
    assert list(iter_invocations(text)) == [["one", "a|b"], ["two"], ["three", "--four"]]


@pytest.fixture(scope="module")
def stubbed_cli():
    """The real CLI parser, with each callback replaced by one that records the command's name."""
    root, invoked_commands = typer.main.get_command(app), []
    for name, command in walk_commands(root):
        command.callback = (
            None if hasattr(command, "commands") else lambda name=name, **_: invoked_commands.append(name)
        )
    return root, invoked_commands


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(arguments, id=f"{location} {' '.join(arguments[:2])}")
        for location, text in iter_code_blocks("sh", "bash", "shell", "console")
        for arguments in iter_invocations(text)
    ],
)
def test_a_command_in_a_shell_block_parses(arguments, stubbed_cli):
    root, invoked_commands = stubbed_cli
    invoked_commands.clear()
    root.main(arguments, "hopseal", standalone_mode=False)
    assert invoked_commands or "--help" in arguments
