"""The callback seam, and the small callbacks that every run has."""
