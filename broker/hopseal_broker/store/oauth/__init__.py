"""Chains, tokens, revocations and keys."""
