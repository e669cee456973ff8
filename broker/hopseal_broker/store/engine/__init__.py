"""Connections, transactions and statement helpers."""
