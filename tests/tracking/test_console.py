import os
import pty
import re
import select
import subprocess
import sys
from contextlib import suppress

SCRIPT = """
import logging, random, sys
from olmo_resume.runs.sinks.console import Console, setup_logging

setup_logging(0)
setup_logging(rank := int(sys.argv[1]))
log = logging.getLogger("olmo_resume.test")
state = random.getstate()
console = Console(log_interval=10)
console.start(0, 25)
for step in range(1, 26):
    row = {"step": step, "train/CrossEntropyLoss": 5 / step, "throughput/tokens_per_second": 12345}
    console.row(row | ({"eval/c4/CrossEntropyLoss": 2.5} if step == 7 else {}))
log.warning("Cannot read %s", "s3://id:sesame@bucket/[bold]caf\\xe9\\x1b]0;title\\x07\\nforged")
try:
    raise ValueError("sesame" + "-from-env")
except ValueError:
    log.exception("It broke")
console.close()
assert random.getstate() == state
"""
ENVIRONMENT = os.environ | {"WANDB_API_KEY": "sesame-from-env", "TERM": "xterm", "COLUMNS": "100"}


def batch_log(rank, **environment):
    command = [sys.executable, "-c", SCRIPT, str(rank)]
    return subprocess.run(
        command,
        env=ENVIRONMENT | environment,
        capture_output=True,
        text=True,
        check=True,
        timeout=600,
    )


def test_a_batch_log_gets_plain_lines():
    out = batch_log(0, FORCE_COLOR="1").stdout
    assert re.findall(r"step (\d+)/25", out) == ["1", "10", "20", "25"]
    assert "step 10/25  loss 0.5000  tokens/s 12,345  0:00:00 left\n" in out
    assert "eval/c4/CrossEntropyLoss 2.5000" in out
    assert "\x1b" not in out


def test_records_lose_credentials_and_control_characters():
    done = batch_log(3, PYTHONIOENCODING="ascii")
    assert done.stdout == ""
    assert "[rank 3] WARNING: Cannot read s3://bucket/[bold]caf\\xe9\\x1b]0;" in done.stderr
    assert "\\x07\n    forged" in done.stderr and "ValueError: ***" in done.stderr
    assert "sesame" not in done.stderr


def test_a_terminal_gets_a_bar_with_messages_above_it():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", SCRIPT, "0"]
    process = subprocess.Popen(command, env=ENVIRONMENT, stdout=terminal, stderr=terminal)
    os.close(terminal)
    output = b""
    with suppress(OSError):  # How Linux says that the other end has closed.
        while select.select([screen], [], [], 300)[0] and (chunk := os.read(screen, 4096)):
            output += chunk
    os.close(screen)
    assert process.wait(60) == 0
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output.decode())
    assert re.search(r"step 25/25 ━+ loss 0.2000  12,345 tokens/s  0:00:00 left\s*$", text)
    assert "s3://bucket/[bold]café\\x1b]0;title" in text and "\x1b" not in text
