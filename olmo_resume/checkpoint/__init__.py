"""Checkpoint storage, manifests and retention."""
