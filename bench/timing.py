"""Collects durations and prints them as a table."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence


def compute_percentile(values: Sequence[float], fraction: float) -> float:
    return sorted(values)[min(int(len(values) * fraction), len(values) - 1)]


class Timings:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)

    @contextlib.contextmanager
    def measure(self, name: str) -> Iterator[None]:
        started_at = time.perf_counter()
        yield
        self.seconds[name].append(time.perf_counter() - started_at)

    def print_table(self) -> None:
        print("| Step | Runs | Median, ms | p99, ms |\n|---|--:|--:|--:|")
        for name, seconds in self.seconds.items():
            median, p99 = statistics.median(seconds) * 1000, compute_percentile(seconds, 0.99) * 1000
            print(f"| {name} | {len(seconds)} | {median:.1f} | {p99:.1f} |")
