"""An agent's calls to the broker and to its callees."""
