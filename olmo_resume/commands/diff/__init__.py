"""`olmo-resume diff`."""
