"""Retention, the trusted clock, backup files and restores."""
