"""Values that the A2A client and server must agree on."""

BINDINGS = ("JSONRPC", "HTTP+JSON")

WAIT_PREFERENCE = "wait=1"
