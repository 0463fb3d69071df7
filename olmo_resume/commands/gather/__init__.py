"""`olmo-resume gather`."""
