"""Templates, their filters and static assets."""
