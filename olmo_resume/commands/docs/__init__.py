"""`olmo-resume docs`."""
