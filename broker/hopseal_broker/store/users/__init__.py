"""Users and their credentials, sessions and devices."""
