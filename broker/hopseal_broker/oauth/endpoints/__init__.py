"""One module for each endpoint that agents call."""
