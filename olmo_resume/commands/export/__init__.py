"""`olmo-resume export`."""
