"""Reads hopseal.toml and the files that it names, and reports every problem with its key."""

import json
import os
import tomllib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import SecretStr, ValidationError

from hopseal.wire.jose import KeySet, PublicKey
from hopseal_broker.config import error_messages, error_recovery
from hopseal_broker.config.model import Config
from hopseal_broker.errors import OperatorError


class ConfigError(OperatorError):
    """An invalid config. Each item of `problems` starts with the path of its key."""

    def __init__(self, path: Path, problems: list[str]) -> None:
        # A problem may quote a file name from the config, which could contain newlines or terminal control sequences.
        self.problems = [problem if problem.isprintable() else repr(problem)[1:-1] for problem in problems]
        super().__init__("\n  ".join([f"{path} cannot be used:", *self.problems]))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        hint = "Grant this user read permission" if isinstance(error, PermissionError) else "Correct the path"
        raise OperatorError(f"Cannot read {path}: {error.strerror}. {hint}.") from None
    except UnicodeDecodeError:
        raise OperatorError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError:
        raise OperatorError(f"{str(path)!a} is not a valid file name.") from None


def read_config_text(path: Path) -> str:
    if not path.exists():
        raise OperatorError(f"There is no config at {path}. Pass --config PATH, or create one with `hopseal init DIR`.")
    return read_text(path)


def load(path: Path, *, environment: bool = True) -> Config:
    return parse(read_config_text(path), path, environment=environment)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "Write each line as key = value or [table], with plain spaces, and text in straight quotes."
        if "twice" in str(error) or "overwrite" in str(error):
            hint = "Define each key and table once."
        raise OperatorError(f"{path} is not valid TOML: {error}. {hint}") from None


def parse(
    text: str, path: Path, *, environment: bool = True, also: Callable[[Config], Iterable[str]] = lambda _: ()
) -> Config:
    """Validates `text`, and loads the files that it names, relative to `path`.

    `environment` applies the HOPSEAL_<KEY> overrides. `also` runs additional checks and returns their problems.
    Raises ConfigError with all the problems together.
    """
    overrides = _read_environment_overrides() if environment else {}
    values = parse_toml(text, path) | overrides
    problems: list[str] = []
    placeholders = error_recovery.PlaceholderConfig()
    config: Config | None
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        for details in error.errors():
            problem = error_messages.describe_validation_error(details)
            top_level_key = str(details["loc"][0])
            if top_level_key in overrides:
                problem += f" {_get_variable_name(top_level_key)} sets it."
            problems.append(problem)
        config = placeholders.build_config(values)
    if config is not None:
        config._directory = path.absolute().parent
        reference_problems = [*config.find_problems(), *_load_agent_keys(config), *_load_secrets(config), *also(config)]
        problems += [problem for problem in reference_problems if not placeholders.is_placeholder_error(problem)]
    if problems or config is None:
        raise ConfigError(path, problems)
    return config


def _read_environment_overrides() -> dict[str, str]:
    values = {key: os.environ.get(_get_variable_name(key)) for key in Config.model_fields}
    return {key: value for key, value in values.items() if value}


def _get_variable_name(key: str) -> str:
    return f"HOPSEAL_{key.upper()}"


def _load_agent_keys(config: Config) -> Iterator[str]:
    """Loads each jwks_file into `config.agent_keys`, and yields the problems."""
    for agent_id, agent in config.agents.items():
        try:
            if agent.jwks_file:
                config.agent_keys[agent_id] = load_key_set(config.directory / agent.jwks_file)
        except OperatorError as error:
            yield f"agents.{agent_id}.jwks_file: {error}"


def _load_secrets(config: Config) -> Iterator[str]:
    """Loads each client_secret_file into its table's `client_secret`, and yields the problems."""
    tables: dict[str, dict[str, Any]] = {"providers": config.providers, "connections": config.connections}
    for table_name, clients in tables.items():
        for name, client in clients.items():
            try:
                if client.client_secret_file and client.client_secret:
                    raise OperatorError("set either this key or client_secret, not both.")
                if client.client_secret_file:
                    secret = SecretStr(read_text(config.directory / client.client_secret_file).strip())
                    clients[name] = client.model_copy(update={"client_secret": secret})
            except OperatorError as error:
                yield f"{table_name}.{name}.client_secret_file: {error}"


def load_key_set(path: Path) -> KeySet:
    text = read_text(path)
    if "PRIVATE KEY-----" in text:
        raise OperatorError(f"{path} is a private key, which only its agent should hold. Use the .jwks.json file.")
    try:
        jwks: Any = json.loads(text)["keys"]
    except ValueError, KeyError, TypeError, RecursionError:
        jwks = None
    if not jwks or not isinstance(jwks, list):
        raise OperatorError(f'{path} is not a JWKS. It must contain {{"keys": [...]}} with the public keys.')
    try:
        return KeySet(PublicKey(jwk, name="a key") for jwk in jwks)
    except ValueError as error:
        raise OperatorError(f"{path} is not a valid JWKS: {error}.") from None
