"""Server-side request authentication and state for an agent or service. Independent of a2a-sdk."""
