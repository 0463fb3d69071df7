"""OLMo-core's checkpoints, and its configs as ours."""
