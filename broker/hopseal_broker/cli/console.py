"""The operator's login name, and output that several commands share."""

import os
from collections.abc import Iterable, Sequence

import typer

lazy from hopseal_broker.admin import formatting
lazy from hopseal_broker.admin.deployment import QueryResult


def get_actor() -> str | None:
    """Returns the operator's login name for the audit log. It comes from the environment, and is not authenticated."""
    return os.environ.get("SUDO_USER") or os.environ.get("USER") or os.environ.get("USERNAME")


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        typer.echo(warning, err=True)


def print_listing(result: QueryResult, *, as_json: bool, columns: Sequence[str] = ()) -> None:
    print_warnings(result.warnings)
    typer.echo(formatting.format_listing(result.rows, as_json=as_json, columns=columns))
