"""Hugging Face models, as folders or by their names on the hub."""
