"""Mixtures of experts: routing, the experts' products, the block that has them, and their load."""
