"""One folder a command. Its `command.py` has the arguments and the output, and loads no torch."""
