"""A start: what is saved, the plan that follows from it, the load, and the self-check."""
