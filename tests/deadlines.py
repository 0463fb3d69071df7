"""Lets time run out just after a fault. A short real timeout could end before the fault is met."""

import time
from types import SimpleNamespace

from olmo_resume.storage import retry


def give_up_at_the_first_fault(monkeypatch):
    """An attempt has all its time, and the deadline passes in the pause before the next one."""

    def expire(_seconds):
        raise retry.DeadlinePassed

    monkeypatch.setattr(retry, "time", SimpleNamespace(monotonic=time.monotonic, sleep=expire))


def close_after_a_failed_upload(store, fault_was_met=lambda: True):
    """Close as if checkpoint.upload_timeout had run out just after an upload failed."""
    uploader, deadline = store._saver.uploader, time.monotonic() + 60
    while not (uploader.wait(0.01) or (uploader.last_error and fault_was_met())):
        assert time.monotonic() < deadline, "The upload neither ended nor met the fault."
    store._config.checkpoint.upload_timeout = 0.0
    try:
        store.close()
    finally:
        uploader.thread.join(60)
