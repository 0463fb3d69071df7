"""What a shell makes of printed advice."""

import subprocess


def pasted(text):
    """The arguments that a program gets. As in zsh, a pattern that matches no file is an error."""
    command = ["bash", "-O", "failglob", "-c", f"printf '%s\\0' {text}"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    return done.stdout.split("\0")[:-1]
