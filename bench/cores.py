"""CPU affinity: one core for the server, and another for the load generator."""

import os
from pathlib import Path

ALL = os.sched_getaffinity(0)
SERVER, LOAD = {min(ALL)}, {max(ALL)}


def pin_process(pid: int, cores: set[int]) -> None:
    """Sets the affinity of every thread of process `pid`. New threads inherit it."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        os.sched_setaffinity(int(thread.name), cores)
