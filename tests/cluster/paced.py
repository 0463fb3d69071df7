"""The real trainer, slowed to a step a second for as long as the file `slow` exists."""

import time
from pathlib import Path

from olmo_resume.launch.stopping import StopWatcher
from olmo_resume.train import run

request = StopWatcher.request


def request_slowly(self):
    if Path("slow").exists():
        time.sleep(1)
    return request(self)


if __name__ == "__main__":
    StopWatcher.request = request_slowly
    run()
