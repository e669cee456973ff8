"""Creating the config and the secret of a new deployment."""

from pathlib import Path
from string import Template

import tomlkit

from hopseal_broker import config, files
from hopseal_broker.errors import OperatorError
from hopseal_broker.keys import encryption


def create_deployment_files(config_file: Path, *, issuer: str) -> Path:
    """Writes `config_file` and a new secret file, and returns the secret file's path. It overwrites neither."""
    template = Template(Path(__file__).with_name("template.toml").read_text(encoding="utf-8"))
    text = template.substitute(issuer=tomlkit.string(issuer).as_string())
    secret_file = config_file.parent / config.parse(text, config_file, environment=False).secret_file
    for path in (config_file, secret_file):
        if path.exists():
            raise OperatorError(f"{path} exists, and init never overwrites. Choose another directory.")
    files.write_private(secret_file, f"{encryption.generate_secret()}\n".encode())
    config_file.write_text(text, encoding="utf-8")
    return secret_file
