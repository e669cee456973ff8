"""`hopseal user`."""

from typing import Annotated

import typer

from hopseal_broker.cli.console import get_actor, print_listing
from hopseal_broker.cli.options import DEFAULT_CONFIG, AsJson, ConfigFile
lazy from hopseal_broker import config
lazy from hopseal_broker.admin import users
lazy from hopseal_broker.pages.return_urls import build_invite_url

app = typer.Typer(no_args_is_help=True, help="Enrol, disable and enable users.")

Principal = Annotated[str, typer.Argument(metavar="PRINCIPAL", help="A bare name means local|name.")]
IsNew = Annotated[bool, typer.Option("--new", help="The name is exact, though the broker has no record of it.")]


@app.command("invite")
def invite_user(
    name: Principal,
    reset: Annotated[
        bool, typer.Option("--reset", help="For a lost passkey: first remove their passkeys, sessions and chains.")
    ] = False,
    is_new: IsNew = False,
    config_file: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Print a one-time link that enrols a passkey and signs in."""
    broker_config = config.load(config_file)
    invite = users.invite_user(broker_config, name, actor=get_actor(), reset=reset, is_new=is_new)
    if counts := invite.reset_counts:
        typer.echo(
            f"Reset {invite.principal}. Passkeys removed: {counts.passkeys}. Push devices removed: {counts.devices}. "
            f"Sessions ended: {counts.sessions}. Chains revoked: {counts.chains}.",
            err=True,
        )
    typer.echo(build_invite_url(broker_config, invite.secret))
    typer.echo(
        f"Send this link only to {invite.principal}: whoever enrols with it can approve their payments.", err=True
    )


@app.command("list")
def list_users(as_json: AsJson = False, config_file: ConfigFile = DEFAULT_CONFIG) -> None:
    """List the users who have been invited or have signed in."""
    print_listing(users.list_users(config.load(config_file)), as_json=as_json)


@app.command("disable")
def disable_user(name: Principal, is_new: IsNew = False, config_file: ConfigFile = DEFAULT_CONFIG) -> None:
    """Revoke a user's chains and sessions, and reject new ones."""
    result = users.disable_user(config.load(config_file), name, actor=get_actor(), is_new=is_new)
    typer.echo(f"Disabled {result.principal}. Chains revoked: {result.revoked_chain_count}.")


@app.command("enable")
def enable_user(name: Principal, config_file: ConfigFile = DEFAULT_CONFIG) -> None:
    """Enable a disabled user. Revoked chains stay revoked."""
    result = users.enable_user(config.load(config_file), name, actor=get_actor())
    typer.echo(f"Enabled {result.principal}." if result.was_disabled else f"{result.principal} was not disabled.")
