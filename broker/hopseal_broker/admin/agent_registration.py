"""Appending an agent to a config file, without changing its comments or layout."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from hopseal.wire.jose import PrivateKey
from hopseal_broker import config, files
from hopseal_broker.errors import OperatorError, sanitize_for_message
from hopseal_broker.rules.policy import ID_PATTERN, ID_RULE


@dataclass(frozen=True, slots=True)
class RegisteredAgent:
    issuer: str
    key_file: Path
    unrelated_problems: list[str]


def register_agent(config_file: Path, agent_id: str, *, url: str | None, name: str | None) -> RegisteredAgent:
    """Generates the agent's key files and appends its table. If that fails, the key files are removed."""
    if not re.fullmatch(ID_PATTERN, agent_id):
        raise OperatorError(f"{sanitize_for_message(agent_id)} is not a valid agent ID: {ID_RULE}.")
    text = config.read_config_text(config_file)
    values = config.parse_toml(text, config_file)
    agents = values.get("agents")
    if isinstance(agents, dict) and agent_id in agents:
        raise OperatorError(f"{config_file} already has agents.{agent_id}. Edit that table, or choose another ID.")
    table = {"name": name, "url": url, "jwks_file": f"keys/{agent_id}.jwks.json"}
    table_text = "\n" + tomlkit.dumps({"agents": {agent_id: {key: value for key, value in table.items() if value}}})
    key_directory = config_file.absolute().parent / "keys"
    key_file = key_directory / f"{agent_id}.pem"
    jwks_file = key_directory / f"{agent_id}.jwks.json"
    for path in (key_file, jwks_file):
        if path.exists():
            raise OperatorError(f"{path} exists, and keys are never overwritten. Move or rename it first.")
    key = PrivateKey.generate()
    files.write_jwks(jwks_file, key)
    try:
        unrelated_problems = _find_unrelated_problems(text + table_text, config_file, agent_id)
        files.write_private(key_file, key.to_pem())
        with config_file.open("a", encoding="utf-8") as file:
            file.write(table_text)
    except BaseException:
        jwks_file.unlink()
        key_file.unlink(missing_ok=True)
        raise
    issuer = os.environ.get("HOPSEAL_ISSUER") or str(values.get("issuer", ""))
    return RegisteredAgent(issuer, key_file, unrelated_problems)


def _find_unrelated_problems(text: str, config_file: Path, agent_id: str) -> list[str]:
    """Raises OperatorError only for problems in the new table: other tables may name agents that are not added yet."""
    try:
        config.parse(text, config_file)
    except config.ConfigError as error:
        agent_problems = [problem for problem in error.problems if problem.startswith(f"agents.{agent_id}.")]
        if agent_problems:
            raise OperatorError("\n  ".join([f"{agent_id} was not added:", *agent_problems])) from None
        return error.problems
    return []
