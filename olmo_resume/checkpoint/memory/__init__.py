"""Snapshots: checkpoints of the usual format, in the memory of the agents of `launch`."""
