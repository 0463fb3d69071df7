"""The start of a job: find a checkpoint, decide, apply, and check."""
