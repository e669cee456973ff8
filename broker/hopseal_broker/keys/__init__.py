"""Signing keys, agents' keys and encryption."""
