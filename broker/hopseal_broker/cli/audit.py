"""`hopseal audit`."""

import json
import re
import sys
import time
from datetime import UTC, datetime
from typing import Annotated

import typer

from hopseal_broker.cli.console import print_warnings
from hopseal_broker.cli.options import DEFAULT_CONFIG, ConfigFile
lazy from hopseal_broker import config
lazy from hopseal_broker.admin import audit_log, formatting

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TIME_HELP = "An ISO 8601 date or time, in UTC by default, or an age such as 30m, 12h or 7d."


def _parse_timestamp(text: str) -> int:
    if match := re.fullmatch(r"([0-9]{1,6})([smhd])", text):
        count, unit = match.groups()
        return int(time.time()) - int(count) * _SECONDS_PER_UNIT[unit]
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter("expected 2027-01-31, 2027-01-31T09:30Z, or an age such as 12h") from None
    return int(timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp())


def _require_printable(text: str) -> str:
    if not text.isprintable():
        raise typer.BadParameter("an ID cannot contain a non-printable character")
    return text


def print_audit_log(
    user: Annotated[str | None, typer.Option(metavar="PRINCIPAL", help="Filter by principal.")] = None,
    agent: Annotated[
        str | None, typer.Option(metavar="ID", parser=_require_printable, help="Filter by participating agent.")
    ] = None,
    chain: Annotated[str | None, typer.Option(metavar="ID", parser=_require_printable, help="Filter by chain.")] = None,
    since: Annotated[int | None, typer.Option(metavar="TIME", parser=_parse_timestamp, help=_TIME_HELP)] = None,
    until: Annotated[
        int | None, typer.Option(metavar="TIME", parser=_parse_timestamp, help="The exclusive end time.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, max=1_000_000, help="Print only this many of the latest events.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
    config_file: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Print the audit log, oldest first: chains, hops, approvals, revocations, errors and operator actions."""
    result = audit_log.query_events(
        config.load(config_file), user=user, agent_id=agent, chain_id=chain, since=since, until=until, limit=limit
    )
    print_warnings(result.warnings)
    lines = map(json.dumps, result.rows) if as_json else formatting.format_audit_log(result.rows)
    sys.stdout.writelines(f"{line}\n" for line in lines)
