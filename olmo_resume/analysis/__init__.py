"""Reads the logs of runs. Imports no torch."""
