"""Queries on approvals, and on their secrets, receipts, notifications and audit events."""
