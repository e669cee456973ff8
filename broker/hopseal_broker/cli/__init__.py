"""The `hopseal` command. Each command's imports are lazy, so that `--help` is fast."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from hopseal_broker.cli import agent, audit, backup, chain, config, demo, explain, init, key, receipt, serve, user
from hopseal_broker.errors import OperatorError

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command("demo", short_help="Run an end-to-end payment on loopback.")(demo.start_demo)
app.command("init", short_help="Write a config and the broker's secret.")(init.initialize_deployment)
app.command("serve")(serve.serve_broker)
app.command("explain", short_help="Report whether the config allows a path.")(explain.explain_path)
app.command("audit", short_help="Print the audit log.")(audit.print_audit_log)
app.command("backup")(backup.create_backup)
app.command("restore", short_help="Replace the database with a backup.")(backup.restore_backup)
app.add_typer(config.app, name="config")
app.add_typer(agent.app, name="agent")
app.add_typer(user.app, name="user")
app.add_typer(chain.app, name="chain")
app.add_typer(key.app, name="key")
app.add_typer(receipt.app, name="receipt")


@app.callback()
def apply_global_options(
    config_file: Annotated[Path | None, typer.Option("--config", help="The config file, for any command.")] = None,
) -> None:
    """A credential broker that lets a chain of agents act for one user."""
    if config_file is not None:
        os.environ["HOPSEAL_CONFIG"] = str(config_file)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The output has arrows, which some encodings lack.
    try:
        app()
    except (OperatorError, OSError) as error:
        sys.exit(f"Error: {error}")
