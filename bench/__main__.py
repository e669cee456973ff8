"""`make bench`: prints the table in docs/performance.md. Requires Linux and two idle cores."""

import argparse
import os
from functools import partial

import uvloop

from bench import cores, footprint, hops, sdk, table

parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
parser.add_argument(
    "--peer", metavar="COMMAND", help="starts the peer server; the port is appended as the last argument"
)
parser.add_argument("parts", nargs="*", help="hops, postgresql, history, messages, chains, memory or commands")
options = parser.parse_args()

PARTS = {
    "hops": partial(hops.measure_against_peer, options.peer),
    "postgresql": hops.measure_on_postgresql,
    "history": hops.measure_with_history,
    "messages": sdk.measure_messages,
    "chains": sdk.measure_chains,
    "memory": footprint.measure_memory,
    "commands": footprint.measure_startup,
}
if unknown := set(options.parts) - set(PARTS):
    parser.error(f"unknown part {min(unknown)!r}")

cores.pin_process(os.getpid(), cores.LOAD)
table.print_heading()
for name in options.parts or PARTS:
    uvloop.run(PARTS[name]())
