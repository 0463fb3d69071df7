"""Scores on held-out data and downstream tasks."""
