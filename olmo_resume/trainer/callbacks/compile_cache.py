"""Carries compiled code from one job of a run to the next.

Each rank compiles in a private folder on its node, so no rank reads what another is writing. The
folder is filled from an archive at start, and the archive is replaced, whole, whenever something
new was compiled. There is one for each local rank, since the device's number is in torch's keys.
"""

import io
import logging
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

from torch._dynamo.utils import counters

from olmo_resume.errors import OlmoResumeError
from olmo_resume.storage.files import write_atomically
from olmo_resume.trainer.callbacks.base import Callback, Step

log = logging.getLogger(__name__)

_PLACEHOLDER = b"<private folder>"  # Triton's indexes hold absolute paths.
_TRITON_INDEXES = "triton/*/__grp__*.json"


class CompileCache(Callback):
    def __init__(self, save_folder: Path, publishes: bool) -> None:
        folder = Path(os.environ.get("OLMO_RESUME_COMPILE_CACHE") or save_folder / "compile-cache")
        self._archive = folder / f"local-rank-{os.environ.get('LOCAL_RANK', 0)}.zip"
        self._publishes = publishes
        self._scratch = tempfile.TemporaryDirectory(
            prefix="olmo-compile-", ignore_cleanup_errors=True
        )
        self._private = Path(self._scratch.name)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self._private)
        os.environ["TRITON_CACHE_DIR"] = str(self._private / "triton")
        if self._archive.exists():
            self._unpack()
        self._published = self._work_done()

    def _unpack(self) -> None:
        try:
            if self._archive.stat().st_uid != os.getuid():
                raise PermissionError("it holds code, and belongs to another user")
            with zipfile.ZipFile(self._archive) as archive:
                archive.extractall(self._private)  # It checks each file's CRC.
            for index in self._private.glob(_TRITON_INDEXES):
                index.write_bytes(index.read_bytes().replace(_PLACEHOLDER, bytes(self._private)))
        except Exception as error:  # Damage takes many forms, and none is worth the run.
            log.warning("Compiling afresh: cannot use %s (%s).", self._archive, error)
            shutil.rmtree(self._private, ignore_errors=True)
            self._private.mkdir(mode=0o700, exist_ok=True)

    def after_step(self, step: Step) -> None:
        self._publish()

    def _work_done(self) -> tuple[int, int]:
        return counters["inductor"]["fxgraph_cache_miss"], len([*self._private.glob("triton/*")])

    def _publish(self) -> None:
        if not self._publishes or (done := self._work_done()) == self._published:
            return
        self._published, packed = done, io.BytesIO()
        try:
            with zipfile.ZipFile(packed, "w") as archive:
                for file in filter(Path.is_file, self._private.rglob("*")):
                    content = file.read_bytes()
                    if file.match(_TRITON_INDEXES):
                        content = content.replace(bytes(self._private), _PLACEHOLDER)
                    archive.writestr(str(file.relative_to(self._private)), content)
            self._archive.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._archive, packed.getvalue())
        except (OSError, OlmoResumeError) as error:
            log.warning(
                "The next job will compile again: cannot write %s (%s).", self._archive, error
            )

    def close(self) -> None:
        self._scratch.cleanup()
