"""The process that talks to Weights & Biases. `wandb_sink` starts it, and feeds it JSON lines.

It ends when its input does, so the rows of a trainer that was killed are still delivered.
"""

import json
import logging
import os
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

from olmo_resume.config.printed import shell_path
from olmo_resume.errors import OlmoResumeError
from olmo_resume.runs.failures import find_failures
from olmo_resume.runs.history import read_rows
from olmo_resume.runs.text import scrub
from olmo_resume.runs.timeline import Timeline
from olmo_resume.storage.files import locking, write_atomically

AXIS = "global_step"  # W&B drops a row whose own `step` goes back, as it does after a rollback.
CANCEL_TAGS = {"cancel", "canceled", "cancelled"}
LONGEST_TAG = 64
MOST_FAILURES_NAMED = 200
RECONNECT_SECONDS = 600.0
MARK_SECONDS = 60.0  # Well above the interval at which the client flushes its file.
TAG_CHECK_SECONDS = 5.0
# The WANDB_* variables of the same names take precedence.
TIMEOUT_SECONDS = {"init_timeout": 15.0, "finish_timeout": 15.0}


def is_wanted(row: dict[str, Any], log_interval: int) -> bool:
    return row["step"] % log_interval == 0 or any(key.startswith("eval/") for key in row)


def _last_step_in(offline_file: str) -> int | None:
    """The client has no reader for its files, but a row's step stands in them as plain text."""
    with suppress(OSError), open(offline_file, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - (8 << 20), 0))
        found = re.findall(AXIS.encode() + rb"\x82\x01(.)(\d+)", file.read(), re.DOTALL)
        return next((int(text) for size, text in reversed(found) if ord(size) == len(text)), None)
    return None


def _summary_of_failures(folder: Path) -> dict[str, Any]:
    """From the folder, which also knows of those that a killed job could not report."""
    try:
        found = find_failures(Timeline(folder))
    except OlmoResumeError:
        return {}
    named = list(enumerate(found, 1))[-MOST_FAILURES_NAMED:]
    return {
        "failures/count": len(found),
        "failures/seconds": sum(each.seconds for each in found),
        "failures/steps": sum(each.steps for each in found),
        **{f"failures/{number:04}": scrub(str(each)) for number, each in named},
    }


def _stop_service() -> None:
    import wandb

    with suppress(Exception, SystemExit):  # It may have died.
        wandb.teardown()


class Client:
    """One W&B run, online if that can be had and offline until then."""

    def __init__(self, job: dict[str, Any], replies: IO[str]) -> None:
        self.job, self.replies = job, replies
        self.folder = Path(job["folder"])
        # Offline there is no server to ask which steps it has, so this file remembers.
        self.mark = self.folder / "wandb" / f"{job['id']}.step"
        self.marked_at = time.monotonic()
        self.reconnect_at: float | None = None
        self.check_tags = threading.Event()
        self.summary: dict[str, Any] = {}
        self.tags = [tag for tag in job["tags"] if 0 < len(tag) <= LONGEST_TAG]
        if unfit := [tag for tag in job["tags"] if tag not in self.tags]:
            text = f"W&B takes tags of 1 to {LONGEST_TAG} characters, so these are left out"
            self.tell(f"{text}: {unfit}", logging.WARNING)
        self.connect()
        self.step_to_mark = self.last_step
        threading.Thread(target=self.watch_tags, daemon=True).start()

    def tell(self, text: str, level: int = logging.INFO, *, cancel: bool = False) -> None:
        with suppress(OSError):
            self.replies.write(json.dumps([level, scrub(text), cancel]) + "\n")
            self.replies.flush()

    def connect(self) -> None:
        import wandb

        try:
            self.open(offline=wandb.setup().settings.mode in ("offline", "dryrun"))
            self.reconnect_at = None
        except Exception as error:
            _stop_service()  # Or the attempt would go on in the background.
            try:
                self.open(offline=True)
            except Exception as refusal:
                self.tell(f"W&B refuses its settings: {refusal}", logging.WARNING)
                raise
            if self.reconnect_at is None:
                self.tell(
                    f"Cannot log to W&B: {str(error).strip()}\nTraining goes on. Rows are kept "
                    f"offline in {self.folder / 'wandb'}, and sent once W&B can be reached.",
                    logging.WARNING,
                )
            self.reconnect_at = time.monotonic() + RECONNECT_SECONDS

    def open(self, *, offline: bool) -> None:
        import wandb

        timeouts: dict[str, Any] = {
            name: float(os.environ.get(f"WANDB_{name.upper()}", seconds))
            for name, seconds in TIMEOUT_SECONDS.items()
        }
        if offline:
            timeouts["x_disable_stats"] = True
        run = self.run = wandb.init(
            **{key: self.job[key] for key in ("id", "name", "project", "entity", "group")},
            config=self.job["config"],
            dir=self.folder,
            mode="offline" if offline else None,
            resume="allow",  # Offline too, or a sync would keep only the last job's rows.
            allow_val_change=True,
            settings=wandb.Settings(
                **timeouts,
                finish_timeout_raises=True,
                stop_fn=lambda: self.tell("The run was stopped in W&B.", cancel=True),
                console="off",
                # Command lines, remotes and package URLs can hold credentials.
                x_disable_meta=True,
                disable_git=True,
                save_code=False,
                x_save_requirements=False,
            ),
        )
        # Tags given to `init` would replace those added by hand, the cancel tag among them.
        run.tags = tuple(dict.fromkeys([*(run.tags or ()), *self.tags]))
        run.define_metric(AXIS)
        run.define_metric("*", step_metric=AXIS)
        self.last_step = 0
        if offline:
            with suppress(OSError, ValueError):
                self.last_step = int(self.mark.read_text())
        else:
            self.last_step = int(run.summary.get(AXIS, 0))
            self.tell(f"Logging to W&B at {run.url}")

    def row(self, row: dict[str, Any]) -> None:
        if self.reconnect_at is not None and time.monotonic() > self.reconnect_at:
            self.finish(0)
            self.connect()
        if row["step"] - self.last_step > self.job["log_interval"]:
            self.catch_up(row["step"] - 1)
        self.log(row)

    def catch_up(self, step: int) -> None:
        """Send the rows that were lost to a kill, an outage or a full queue."""
        for missed in read_rows(self.folder, self.last_step + 1, step):
            if is_wanted(missed, self.job["log_interval"]):
                self.log(missed)

    def take(self, message: dict[str, Any]) -> None:
        """The client works through `wandb-core`, which ends at the SIGTERM that Slurm sends to
        every process. Then another is started, and told what the first did not keep."""
        try:
            self.act(message)
        except Exception as error:
            print(scrub(f"Starting wandb-core again: {error!r}"), file=sys.stderr)
            sent, old = self.last_step, self.run
            _stop_service()
            if old.offline and (kept := _last_step_in(old.settings.sync_file)):
                self.write_mark(kept)
            self.connect()
            self.catch_up(sent)
            self.run.summary.update(self.summary)
            self.act(message)

    def act(self, message: dict[str, Any]) -> None:
        if "row" in message:
            self.row(message["row"])
        elif "summary" in message:
            self.summary |= message["summary"]
            self.run.summary.update(message["summary"])
        elif "count_failures" in message:
            self.act({"summary": _summary_of_failures(self.folder)})
        elif "check_tags" in message:
            self.check_tags.set()
        else:
            failed = self.summary.get("status/state") == "failed"
            self.run.define_metric(AXIS)  # Unlike `finish`, it fails if nobody listens.
            self.finish(int(failed or not message["finish"]))

    def log(self, row: dict[str, Any]) -> None:
        # A table such as `data/sources` would become one chart for each file.
        values = {key: value for key, value in row.items() if not isinstance(value, dict | list)}
        values[AXIS] = values.pop("step")
        self.run.log(values)
        self.last_step = row["step"]
        if time.monotonic() - self.marked_at > MARK_SECONDS:
            self.write_mark(min(self.step_to_mark, self.last_step))
            self.step_to_mark, self.marked_at = self.last_step, time.monotonic()

    def write_mark(self, step: int) -> None:
        with suppress(OSError):
            write_atomically(self.mark, str(step), durable=False)

    def watch_tags(self) -> None:
        import wandb

        while self.check_tags.wait():
            self.check_tags.clear()
            if self.run.offline:
                continue
            try:
                tags = wandb.Api(timeout=20).run(self.run.path).tags
            except Exception as error:  # An outage: the next check may do better.
                print(scrub(f"Cannot read the run's tags: {error}"), file=sys.stderr)
                tags = []
            if found := CANCEL_TAGS.intersection(tag.lower() for tag in tags):
                text = f"The W&B run has the tag '{min(found)}'. Remove it before resuming."
                self.tell(text, logging.WARNING, cancel=True)
                return
            time.sleep(TAG_CHECK_SECONDS)

    def finish(self, exit_code: int) -> None:
        try:
            self.run.finish(exit_code)
            self.write_mark(self.last_step)
        except TimeoutError:
            self.tell(
                "W&B did not take the last rows in time. A resume sends them, and so does "
                f"`wandb sync {shell_path(Path(self.run.dir).parent)}`.",
                logging.WARNING,
            )


def main() -> None:
    # Slurm signals every process of a job, and the trainer has rows to send until it has saved.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Its reports are not redacted.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    messages = (json.loads(line) for line in sys.stdin.buffer if line.endswith(b"\n"))
    job = next(messages)
    # The client of a killed trainer may still be finishing the same W&B run.
    with locking(Path(job["folder"], "wandb", f".{job['id']}.lock"), sum(TIMEOUT_SECONDS.values())):
        client = Client(job, replies)
        for message in chain(messages, [{"finish": False}]):  # A killed trainer sends none.
            client.take(message)
            if "finish" in message:
                break


if __name__ == "__main__":
    main()
