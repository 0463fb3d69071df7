"""`olmo-resume data`."""
