"""Models that a config names under `model.custom`."""
