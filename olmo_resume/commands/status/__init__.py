"""`olmo-resume status`."""
