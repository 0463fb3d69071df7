"""`olmo-resume init`."""
