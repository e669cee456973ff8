"""The IDs of chains, tokens and approvals."""

import re
import secrets

is_id = re.compile(r"[0-9a-f]{32}").fullmatch


def generate_id(now: float, *, after: str = "") -> str:
    """Returns an ID that sorts by time, so that inserts append to the index. It is not a secret.

    Its time prefix is never below that of `after`, even with clock skew. Revocation relies on this to find descendants.
    """
    return max(compute_id_lower_bound(now), get_time_prefix(after)) + secrets.token_hex(10)[1:]


def get_time_prefix(identifier: str) -> str:
    return identifier[:13]


def compute_id_lower_bound(timestamp: float) -> str:
    """Returns a string that sorts below all IDs generated from `timestamp` on, and above all earlier ones.

    It is decimal because collations order letters differently: Danish sorts "aa" after "z".
    """
    return f"{min(max(int(timestamp * 1000), 0), 10**13 - 1):013d}"
