"""Logs, metrics and the record of rejected requests."""
