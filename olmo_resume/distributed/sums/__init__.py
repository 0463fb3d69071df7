"""The sum of a step's gradients: its order, and which rank computes each term."""
