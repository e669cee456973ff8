"""`hopseal config`."""

from typing import Annotated

import typer

from hopseal_broker.cli.options import DEFAULT_CONFIG, ConfigFile
lazy from hopseal_broker.admin import config_checks

app = typer.Typer(no_args_is_help=True, help="Check the config.")


@app.command("check")
def check_config(
    providers: Annotated[bool, typer.Option("--providers", help="Also fetch each provider's metadata.")] = False,
    config_file: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """List every problem, with its key and a hint. No database is opened."""
    config = config_checks.check_config_file(config_file, check_providers=providers)
    typer.echo(f"{config_file} has no problems. Agents: {len(config.agents)}. Scopes: {len(config.scopes)}.")
    for warning in config_checks.find_config_warnings(config):
        typer.echo(f"Warning: {warning}", err=True)
