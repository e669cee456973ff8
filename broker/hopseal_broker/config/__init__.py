"""hopseal.toml: the one source of agents and policy."""

from hopseal_broker.config.loader import ConfigError, load, load_key_set, parse, parse_toml, read_config_text, read_text
from hopseal_broker.config.model import Config, Notify, Provider

__all__ = [
    "Config",
    "ConfigError",
    "Notify",
    "Provider",
    "load",
    "load_key_set",
    "parse",
    "parse_toml",
    "read_config_text",
    "read_text",
]
