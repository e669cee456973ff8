"""The ASGI app and the process that serves it."""
