"""`olmo-resume plan`."""
