"""Formatting reports as plain text. No markup is interpreted, so text from agents cannot affect the display."""

import itertools
import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from hopseal.wire.authorization_details import Details, parse_stored_details
from hopseal_broker.approvals.registry import create_handler
from hopseal_broker.store.audit.reports import Report

_AUDIT_HEADINGS = ["AT", "EVENT", "PRINCIPAL", "AGENT", "CHAIN", "WHAT"]
_WIDTH_SAMPLE_ROWS = 1000


def format_timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(seconds))


def escape_text(text: str) -> str:
    """Escapes untrusted `text`, which could contain terminal control sequences."""
    return text if text.isprintable() else ascii(text)


def format_columns(rows: Sequence[Sequence[str]]) -> str:
    """Aligns `rows` without wrapping or truncation, so that IDs can be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def format_listing(reports: Sequence[Report], *, as_json: bool, columns: Sequence[str] = ()) -> str:
    """Returns a table of `columns`, by default all of them, or JSON with every member."""
    if as_json:
        return json.dumps(reports, indent=2)
    if not reports:
        return "None."
    names = columns or list(reports[0])
    headings = [name.removesuffix("_at").replace("_", " ").upper() for name in names]
    rows = [[_format_cell(name, report[name]) for name in names] for report in reports]
    return format_columns([headings, *rows])


def _format_cell(name: str, value: object) -> str:
    if isinstance(value, int | float) and name.endswith(("_at", "_from")):
        return format_timestamp(value)
    return "-" if value is None else escape_text(str(value))


def format_audit_log(events: Iterator[Report]) -> Iterator[str]:
    """Yields the lines of a table. The events are streamed, so only the first rows determine the column widths."""
    rows = map(_format_audit_cells, events)
    first_rows = list(itertools.islice(rows, _WIDTH_SAMPLE_ROWS))
    if not first_rows:
        yield "None."
        return
    widths = [max(map(len, column)) for column in zip(_AUDIT_HEADINGS, *first_rows, strict=True)]
    widths[-1] = 0  # The last column needs no padding.
    for row in itertools.chain([_AUDIT_HEADINGS], first_rows, rows):
        yield "  ".join(map(str.ljust, row, widths, strict=True)).rstrip()


def _format_audit_cells(event: Report) -> list[str]:
    if "details" in event:
        summary = f"{describe_details(parse_stored_details(event['details']))}, by {' → '.join(event['path'])}"
    elif "path" in event:
        summary = f"{' → '.join(event['path'])} [{event['scope']}]"
    elif "description" in event:
        summary = f"{event['error']}: {event['description']}"
    else:
        column_names = ("at", "event", "principal", "agent", "chain_id")
        summary = ", ".join(f"{name} {value}" for name, value in event.items() if value and name not in column_names)
    identifiers = (event[name] or "-" for name in ("principal", "agent", "chain_id"))
    return [format_timestamp(event["at"]), event["event"], *map(escape_text, (*identifiers, summary))]


def format_chain_tree(chain: Report) -> str:
    children: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
    for token in chain["tokens"]:
        children[token["source"]].append((token["id"], _format_token(token)))
    for approval in chain["approvals"]:
        children[approval["source"]].append((approval["id"], _format_approval(approval)))

    def format_children(parent_id: str, indent: str) -> Iterator[str]:
        for position, (child_id, label) in enumerate(children[parent_id], 1):
            is_last = position == len(children[parent_id])
            yield f"{indent}{'└─' if is_last else '├─'} {label}"
            yield from format_children(child_id, indent + ("   " if is_last else "│  "))

    started_at = format_timestamp(chain["started_at"])
    heading = f"chain {chain['id']} for {chain['principal']}, started {started_at} ({chain['state']})"
    if budget := chain["budget"]:
        heading += f", budget {budget['amount']} {budget['currency']}"
    return "\n".join([heading, *format_children(chain["id"], "")])


def _format_token(token: Report) -> str:
    agents = " → ".join(token["path"][-2:]) if token["kind"] == "hop" else f"of {token['path'][-1]}"
    return f"{token['kind']} {agents} [{token['scope']}] ({token['state']})"


def _format_approval(approval: Report) -> str:
    description = describe_details(parse_stored_details(approval["details"]))
    return f"approval {approval['id']} ({approval['state']}): {description}"


def describe_details(details: Details) -> str:
    return create_handler(details).format_summary()
