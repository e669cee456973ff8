"""Formats and constants that the A2A client and server share."""
