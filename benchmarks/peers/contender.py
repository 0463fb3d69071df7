"""The benchmark's side of taking turns: a trainer's ranks, which step only when they are told."""

import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from olmo_resume.launch.local import free_port

ROOT = Path(__file__).parents[2]
_LONGEST_TURN_SECONDS = 900


class Contender:
    """Starts `benchmarks.peers.<script>` on each rank. Reports are the largest over the ranks."""

    def __init__(
        self,
        script: str,
        arguments: Sequence[str],
        folder: Path,
        ranks: int,
        environment: Mapping[str, str],
        python: str = sys.executable,
    ) -> None:
        folder.mkdir()
        self._log, self._lines, self._processes = folder / "log.txt", [], []
        command = [python, "-m", f"benchmarks.peers.{script}", *arguments]
        # Some packages may be found only through PYTHONPATH, and the ranks run in another folder.
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        path = os.pathsep.join(map(os.path.abspath, (ROOT, *inherited)))
        shared = {**os.environ, **environment, "PYTHONPATH": path, "WANDB_MODE": "offline"}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        shared |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        for rank in range(ranks):
            line, theirs = socket.socketpair()
            variables = shared | {"RANK": rank, "LOCAL_RANK": rank, "TURN_SOCKET": theirs.fileno()}
            with theirs, self._log.open("ab") as log:
                process = subprocess.Popen(
                    [*command, f"--save_folder={folder / 'run'}"],
                    env={name: str(value) for name, value in variables.items()},
                    pass_fds=[theirs.fileno()],
                    stdout=log,
                    stderr=log,
                    cwd=folder,
                )
            self._lines.append(line)
            self._processes.append(process)

    def grant(self, steps: int) -> None:
        for line in self._lines:
            line.sendall(bytes([steps]))

    def report(self) -> dict:
        """Wait until every rank has started, or has used its turn."""
        texts = dict.fromkeys(self._lines, b"")
        while waiting := [line for line, text in texts.items() if not text.endswith(b"\n")]:
            ready = select.select(waiting, [], [], _LONGEST_TURN_SECONDS)[0]
            if not ready or not (received := ready[0].recv(4096)):
                log = self._log.read_text(errors="replace")[-4000:]
                raise SystemExit(f"{self._log.parent.name} failed or hung. Its log ends:\n{log}")
            texts[ready[0]] += received
        reports = [json.loads(text) for text in texts.values()]
        return {key: max(report[key] for report in reports) for key in reports[0]}

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
        for line in self._lines:
            line.close()
