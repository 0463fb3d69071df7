"""Optimizers, clipping and schedules. All of it works on one rank's shards."""
