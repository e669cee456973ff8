"""Requesting, deciding and redeeming approvals."""
