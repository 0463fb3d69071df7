"""A run's folder: its logs, the sinks, and reading them back. Imports no torch."""
