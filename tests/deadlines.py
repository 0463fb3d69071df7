"""Waits for events, and lets time run out after a fault: a short timeout could end before it."""

import time
from dataclasses import replace
from types import SimpleNamespace

from olmo_resume.storage import retry


def until(condition, describe=str, seconds=60, pause_seconds=0.01):
    """Wait for the condition's first true value. Only a failing test waits this long."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(pause_seconds)
    return value


def give_up_at_the_first_fault(monkeypatch):
    """An attempt has all its time, and the deadline passes in the pause before the next one."""

    def expire(_seconds):
        raise retry.DeadlinePassed

    monkeypatch.setattr(retry, "time", SimpleNamespace(monotonic=time.monotonic, sleep=expire))


def close_after_a_failed_upload(store, fault_was_met=lambda: True):
    """Close as if checkpoint.upload_timeout had run out just after an upload failed."""
    uploader = store._saver.uploader
    until(
        lambda: uploader.wait(0) or (uploader.last_error and fault_was_met()),
        lambda: "The upload neither ended nor met the fault.",
    )
    config = store._saver._config
    impatient = replace(config.checkpoint, upload_timeout=0.0)
    store._saver._config = replace(config, checkpoint=impatient)
    try:
        store.close()
    finally:
        uploader.thread.join(60)
