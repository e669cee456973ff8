"""The tokens that a request presents as its authority."""
