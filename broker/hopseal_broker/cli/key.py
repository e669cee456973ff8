"""`hopseal key`."""

from typing import Annotated

import typer

from hopseal_broker.cli.console import get_actor
from hopseal_broker.cli.options import DEFAULT_CONFIG, AsJson, ConfigFile
lazy from hopseal_broker import config
lazy from hopseal_broker.admin import formatting, keys

app = typer.Typer(no_args_is_help=True, help="List and rotate the broker's signing keys.")


@app.command("list")
def list_keys(as_json: AsJson = False, config_file: ConfigFile = DEFAULT_CONFIG) -> None:
    """List the signing keys, oldest first."""
    typer.echo(formatting.format_listing(keys.list_keys(config.load(config_file)), as_json=as_json))


@app.command("rotate")
def rotate_key(
    immediately: Annotated[
        bool, typer.Option("--now", help="After a leak: withdraw every key immediately, and revoke every chain.")
    ] = False,
    config_file: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Publish the next key, which starts signing an hour later. The broker also rotates keys on a schedule."""
    broker_config = config.load(config_file)
    if immediately:
        keys.replace_all_keys(broker_config, actor=get_actor(), on_withdrawn=_print_withdrawal)
        typer.echo("The stored receipts are signed with the new key. Copies stored elsewhere must be fetched again.")
    else:
        key = keys.rotate_key(broker_config, actor=get_actor())
        typer.echo(f"The key {key.kid} is published, and signs from {formatting.format_timestamp(key.signs_from)}.")


def _print_withdrawal(revoked_chain_count: int) -> None:
    typer.echo(f"Every earlier key is withdrawn. Chains revoked: {revoked_chain_count}.")
