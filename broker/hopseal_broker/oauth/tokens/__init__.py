"""The formats of the tokens that the broker issues."""
