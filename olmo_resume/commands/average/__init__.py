"""`olmo-resume average`."""
