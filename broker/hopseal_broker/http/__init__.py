"""Limits that apply to every HTTP request."""
