"""Prints the benchmark table: each row has a median, its range and a baseline."""

import statistics
from collections.abc import Sequence

ROUND_COUNT = 5


def format_summary(values: Sequence[float], unit: str = "") -> str:
    def format_number(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    spread = f" ({format_number(min(values))} to {format_number(max(values))})" if len(values) > 1 else ""
    return f"{format_number(statistics.median(values))}{unit}{spread}"


def print_heading() -> None:
    print("| Measure | Hopseal | Against | Ratio |\n|---|--:|--:|--:|", flush=True)


def print_row(label: str, values: Sequence[float], baseline: Sequence[float] = (), *, unit: str = "") -> None:
    baseline_summary = ratio = ""
    if baseline:
        baseline_summary = format_summary(baseline, unit)
        ratio = f"{statistics.median(values) / statistics.median(baseline):.2f}x"
    print(f"| {label} | {format_summary(values, unit)} | {baseline_summary} | {ratio} |", flush=True)
