"""`hopseal agent`."""

import shlex
from typing import Annotated

import typer

from hopseal_broker.cli.console import get_actor, print_listing
from hopseal_broker.cli.options import DEFAULT_CONFIG, AsJson, ConfigFile
lazy from hopseal_broker import config
lazy from hopseal_broker.admin import agents
lazy from hopseal_broker.admin.agent_registration import register_agent

app = typer.Typer(no_args_is_help=True, help="Register, disable and enable agents.")

AgentId = Annotated[str, typer.Argument(metavar="ID")]


@app.command("add")
def add_agent(
    agent_id: AgentId,
    url: Annotated[str | None, typer.Option(help="The agent's URL, which is also its audience value.")] = None,
    name: Annotated[str | None, typer.Option(help="The display name that users see.")] = None,
    config_file: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Generate a key, add the agent to the config, and print the agent's environment variables."""
    agent = register_agent(config_file, agent_id, url=url, name=name)
    environment = {"ISSUER": agent.issuer, "AGENT_ID": agent_id, "KEY_FILE": str(agent.key_file), "AGENT_URL": url}
    for variable, value in environment.items():
        if value:
            typer.echo(f"export HOPSEAL_{variable}={shlex.quote(value)}")
    typer.echo(
        f"# Set the policy for {agent_id} in {config_file}, then send the broker SIGHUP or restart it.", err=True
    )
    typer.echo("# Move the key file to the agent's host. The broker never reads it.", err=True)
    for problem in agent.unrelated_problems:
        typer.echo(f"# Remaining config problem: {problem}", err=True)


@app.command("list")
def list_agents(as_json: AsJson = False, config_file: ConfigFile = DEFAULT_CONFIG) -> None:
    """List the config's agents, and whether each is disabled."""
    print_listing(agents.list_agents(config.load(config_file)), as_json=as_json)


@app.command("disable")
def disable_agent(agent_id: AgentId, config_file: ConfigFile = DEFAULT_CONFIG) -> None:
    """Revoke an agent's chains and hops, and reject its requests and new hops to it."""
    revoked_count = agents.disable_agent(config.load(config_file), agent_id, actor=get_actor())
    typer.echo(f"Disabled {agent_id}. Chains and hops revoked: {revoked_count}.")


@app.command("enable")
def enable_agent(agent_id: AgentId, config_file: ConfigFile = DEFAULT_CONFIG) -> None:
    """Enable a disabled agent. Revoked chains and hops stay revoked."""
    was_disabled = agents.enable_agent(config.load(config_file), agent_id, actor=get_actor())
    typer.echo(f"Enabled {agent_id}." if was_disabled else f"{agent_id} was not disabled.")


@app.command("pin")
def pin_card(
    agent_id: AgentId,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the pin.")] = False,
    config_file: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Pin an agent's card, so that callers reject any other, and print its differences from the last pin."""
    broker_config = config.load(config_file)
    if remove:
        was_pinned = agents.unpin_card(broker_config, agent_id, actor=get_actor())
        typer.echo(f"Unpinned {agent_id}." if was_pinned else f"{agent_id} was not pinned.")
        return
    differences = agents.pin_card(broker_config, agent_id, actor=get_actor())
    typer.echo("\n".join(differences) or "The card matches the last pin.")
    typer.echo(f"Pinned {agent_id}. Review the card's text: the broker does not verify the skills that it declares.")
