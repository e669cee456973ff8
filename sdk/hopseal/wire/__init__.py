"""The wire formats that agents and the broker share. This package does no I/O."""
