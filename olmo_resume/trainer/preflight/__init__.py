"""What is tried or counted before the first step. `checks.py` is the entry point."""
