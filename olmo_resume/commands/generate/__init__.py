"""`olmo-resume generate`."""
