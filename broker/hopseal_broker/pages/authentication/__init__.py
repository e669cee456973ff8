"""Sessions, cookies and WebAuthn ceremonies."""
