"""`hopseal init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from hopseal_broker.cli.options import DEFAULT_CONFIG
lazy from hopseal_broker.admin.initialization import create_deployment_files


def initialize_deployment(
    directory: Annotated[Path, typer.Argument(metavar="DIR")],
    issuer: Annotated[str, typer.Option(metavar="URL", help="The broker's public URL.")] = "http://localhost:8400",
) -> None:
    """Write a commented config, and the secret that encrypts the broker's keys."""
    config_file = directory / DEFAULT_CONFIG
    secret_file = create_deployment_files(config_file, issuer=issuer)
    typer.echo(f"Wrote {config_file} and {secret_file}. Back up the secret: the broker cannot start without it.")
    cd_instruction = "" if directory == Path() else f"cd {shlex.quote(str(directory))}, then "
    typer.echo(f"Next: {cd_instruction}`hopseal agent add ID` and `hopseal serve`.")
