"""`olmo-resume inspect`."""
