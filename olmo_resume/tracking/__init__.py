"""What a run records and shows: its logs, the console, and Weights & Biases."""
