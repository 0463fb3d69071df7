"""`olmo-resume replay`."""
