"""`olmo-resume eval`."""
