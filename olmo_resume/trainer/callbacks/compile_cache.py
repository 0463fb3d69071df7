"""Carries compiled code from one job of a run to the next.

Each rank compiles in a private folder on its node, so no rank reads what another is writing. The
folder is filled from an archive at start, and the archive is replaced, whole, whenever something
new was compiled. There is one for each local rank, since the device's number is in torch's keys.

An archive holds code, and a run folder may come from anyone. So its comment is a signature, by a
key that lies outside the run, and an archive without the right one is not opened.
"""

import hmac
import io
import logging
import os
import secrets
import shutil
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from torch._dynamo.utils import counters

from olmo_resume.errors import OlmoResumeError
from olmo_resume.storage.files import write_atomically
from olmo_resume.trainer.callbacks.base import Callback, Step

log = logging.getLogger(__name__)

_PLACEHOLDER = b"<private folder>"  # Triton's indexes hold absolute paths.
_TRITON_INDEXES = "triton/*/__grp__*.json"
_SIGNATURE_BYTES = 64


def _key(folder: Path) -> bytes:
    """The user's key, which is made at its first use."""
    if not (path := folder / f"compile-cache-{os.getuid()}.key").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder) as draft:  # Only the user may read it.
            draft.write(secrets.token_bytes(32))
            draft.flush()
            os.fsync(draft.fileno())
            with suppress(FileExistsError):  # Another rank's came first.
                os.link(draft.name, path)
    if path.stat().st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user")
    return path.read_bytes()


class CompileCache(Callback):
    def __init__(self, save_folder: Path, publishes: bool) -> None:
        named = os.environ.get("OLMO_RESUME_COMPILE_CACHE")
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        self._key_folder = Path(named) if named else Path(state, "olmo-resume")
        folder = Path(named or save_folder / "compile-cache")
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
            packed = self._archive.read_bytes()
            if not hmac.compare_digest(packed[-_SIGNATURE_BYTES:], self._signature(packed)):
                raise PermissionError(
                    f"it is damaged, or no job signed it with the key in {self._key_folder}"
                )
            with zipfile.ZipFile(io.BytesIO(packed)) as archive:
                archive.extractall(self._private)
            for index in self._private.glob(_TRITON_INDEXES):
                index.write_bytes(index.read_bytes().replace(_PLACEHOLDER, bytes(self._private)))
        except Exception as error:  # Damage takes many forms, and none is worth the run.
            log.warning("Compiling afresh: cannot use %s (%s).", self._archive, error)
            shutil.rmtree(self._private, ignore_errors=True)
            self._private.mkdir(mode=0o700, exist_ok=True)

    def _signature(self, packed: bytes) -> bytes:
        signed = memoryview(packed)[:-_SIGNATURE_BYTES]
        return hmac.digest(_key(self._key_folder), signed, "sha256").hex().encode()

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
                archive.comment = bytes(_SIGNATURE_BYTES)  # A zip file ends with it.
                for file in filter(Path.is_file, self._private.rglob("*")):
                    content = file.read_bytes()
                    if file.match(_TRITON_INDEXES):
                        content = content.replace(bytes(self._private), _PLACEHOLDER)
                    archive.writestr(str(file.relative_to(self._private)), content)
            signature = self._signature(packed.getvalue())
            packed.seek(-_SIGNATURE_BYTES, os.SEEK_END)
            packed.write(signature)
            self._archive.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._archive, packed.getvalue())
        except (OSError, OlmoResumeError) as error:
            log.warning(
                "The next job will compile again: cannot write %s (%s).", self._archive, error
            )

    def close(self) -> None:
        self._scratch.cleanup()
