"""`olmo-resume launch`: one node of a job that recovers."""
