"""From the text of a file and its overrides to typed values, with the line of each."""
