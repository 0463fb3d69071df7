"""The one exact step, and the save and restore of its state."""
