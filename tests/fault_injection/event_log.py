"""An append-only file that the agents' processes share with the test. It also backs the payment processor."""

import json
import os
import time
from enum import StrEnum
from typing import NamedTuple


class Phase(StrEnum):
    """What one run of `execute` is doing. The first three are those of travel and booking."""

    BEFORE_DELEGATION = "before delegation"
    DURING_DELEGATION = "during delegation"
    AFTER_DELEGATION = "after delegation"
    BEFORE_REQUEST = "before request"
    DURING_APPROVAL = "during approval"
    BEFORE_CHARGE = "between redemption and charge"
    AFTER_CHARGE = "after charge"
    EXITED = "exited"


class ChargeAttempt(NamedTuple):
    order_id: str
    idempotency_key: str
    amount: str
    attempted_at: float


class EventLog:
    """Each event is one `write` in append mode, so it is atomic and survives SIGKILL."""

    def __init__(self, path):
        self._path = path
        self._events = []
        self._read_offset = 0
        self._phases_by_pid = {}
        path.touch()

    def append_event(self, kind, **fields):
        event = {"kind": kind, "time": time.time(), "pid": os.getpid(), **fields}
        with self._path.open("ab", buffering=0) as file:
            file.write(f"{json.dumps(event)}\n".encode())

    def list_events(self, kind):
        self._read_new_events()
        return [event for event in self._events if event["kind"] == kind]

    def list_phases(self, pid):
        """Returns the latest phase of each execution in the process `pid` that has not exited."""
        self._read_new_events()
        return [phase for phase in self._phases_by_pid.get(pid, {}).values() if phase != Phase.EXITED]

    def _read_new_events(self):
        with self._path.open("rb") as file:
            file.seek(self._read_offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_offset += sum(map(len, lines))
        for event in map(json.loads, lines):
            self._events.append(event)
            if event["kind"] == "phase":
                self._phases_by_pid.setdefault(event["pid"], {})[event["task_id"]] = Phase(event["phase"])


class Processor:
    """A durable payment processor. It records every attempt, and the first with each idempotency key is a charge."""

    def __init__(self, event_log):
        self._event_log = event_log

    def charge_order(self, order_id, amount, *, idempotency_key):
        self._event_log.append_event("charge", order_id=order_id, amount=amount, idempotency_key=idempotency_key)

    def list_attempts(self):
        return [
            ChargeAttempt(event["order_id"], event["idempotency_key"], event["amount"], event["time"])
            for event in self._event_log.list_events("charge")
        ]

    def list_charges(self):
        charges_by_key = {}
        for attempt in self.list_attempts():
            charges_by_key.setdefault(attempt.idempotency_key, attempt)
        return list(charges_by_key.values())
