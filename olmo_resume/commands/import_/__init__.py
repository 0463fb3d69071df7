"""`olmo-resume import`."""
