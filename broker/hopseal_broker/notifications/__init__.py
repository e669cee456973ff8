"""Notifications of pending approvals: one module for each channel, and the dispatcher of the queue."""
