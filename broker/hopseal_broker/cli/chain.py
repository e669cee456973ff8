"""`hopseal chain`."""

import json
from typing import Annotated

import typer

from hopseal_broker.cli.console import get_actor, print_listing
from hopseal_broker.cli.options import DEFAULT_CONFIG, AsJson, ConfigFile
from hopseal_broker.errors import OperatorError
lazy from hopseal_broker import config
lazy from hopseal_broker.admin import chains, formatting

app = typer.Typer(no_args_is_help=True, help="Inspect and revoke chains.")

ChainOrApproval = Annotated[
    str, typer.Argument(metavar="ID", help="A chain ID, or the ID of an approval or receipt in the chain.")
]


@app.command("list")
def list_chains(
    user: Annotated[str | None, typer.Option(metavar="PRINCIPAL", help="Filter by principal.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="The maximum number of chains.")] = 100,
    as_json: AsJson = False,
    config_file: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """List the latest chains, newest first."""
    result = chains.list_chains(config.load(config_file), user=user, limit=limit)
    print_listing(result, as_json=as_json, columns=("id", "started_at", "state", "starter", "principal"))


@app.command("show")
def show_chain(chain_id: ChainOrApproval, as_json: AsJson = False, config_file: ConfigFile = DEFAULT_CONFIG) -> None:
    """Print a chain's tree of hops, leases and approvals."""
    report = chains.get_chain_report(config.load(config_file), chain_id)
    typer.echo(json.dumps(report, indent=2) if as_json else formatting.format_chain_tree(report))


@app.command("revoke")
def revoke_chains(
    chain_id: Annotated[str | None, typer.Argument(metavar="ID")] = None,
    revoke_all: Annotated[bool, typer.Option("--all", help="Revoke every chain.")] = False,
    config_file: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Revoke a chain, with its hops, leases and open approvals."""
    if revoke_all == (chain_id is not None):
        raise OperatorError("Pass either a chain ID or --all.")
    broker_config = config.load(config_file)
    if chain_id is None:
        revoked_count = chains.revoke_all_chains(broker_config, actor=get_actor())
        typer.echo(f"Chains revoked: {revoked_count}.")
    elif chains.revoke_chain(broker_config, chain_id, actor=get_actor()):
        typer.echo("Chains revoked: 1.")
    else:
        typer.echo("Chains revoked: 0. It was revoked already.")
