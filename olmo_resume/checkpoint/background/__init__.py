"""What runs behind training: writing and committing a save, and uploading it."""
