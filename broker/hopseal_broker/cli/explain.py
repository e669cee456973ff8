"""`hopseal explain`."""

from typing import Annotated

import typer

from hopseal_broker.cli.options import DEFAULT_CONFIG, ConfigFile
lazy from hopseal_broker.admin import policy_explanation


def explain_path(
    path: Annotated[list[str], typer.Argument(metavar="AGENT AGENT...", help="The path, originating client first.")],
    scope: Annotated[
        list[str] | None, typer.Option(metavar="S", help="A scope that must reach the last agent.")
    ] = None,
    ask: Annotated[
        str | None, typer.Option(metavar="KIND", help="An approval type that the last agent requests.")
    ] = None,
    config_file: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Report whether the config allows a path, and which line rejects it."""
    explanation = policy_explanation.explain_config_path(config_file, path, scopes=scope or (), approval_type=ask)
    typer.echo(f"{'Allowed' if explanation.is_allowed else 'Rejected'}: {' → '.join(path)}")
    for step in explanation.steps:
        typer.echo(f"  {'yes' if step.is_allowed else 'NO '}  {step.text}")
        for line in explanation.list_source_lines(step):
            location = f"       {config_file}:{line.number}"
            typer.echo(f"{location}: {line.text}" if line.text else location)
    raise typer.Exit(0 if explanation.is_allowed else 1)
