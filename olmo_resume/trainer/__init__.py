"""Builds the parts of a run, resumes it, and steps it to its end."""
