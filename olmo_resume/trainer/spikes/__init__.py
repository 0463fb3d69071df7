"""Loss spikes: detect, diagnose, and roll back."""
