"""What a disk offers, and whether it is there at all."""

import errno
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from olmo_resume.errors import StorageError, UserError, may_pass_by_itself

log = logging.getLogger(__name__)

DECLARED, MOUNTED = Path("/etc/fstab"), Path("/proc/self/mounts")
_LOCAL_LOCKS = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}
_BUCKET_MOUNTS = re.compile("s3fs|gcsfuse|rclone|blobfuse|goofys|geesefs|mountpoint-s3")
# gcsfuse says EMFILE of a folder with more files than it will rename.
_UNSUPPORTED = {errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.EXDEV, errno.EPERM, errno.EMFILE}
_INSTEAD = "Keep save_folder on a disk, and name the bucket as remote_save_folder."


class _Mount(NamedTuple):
    point: Path
    kind: str
    options: list[str]


def _mounts_above(path: str | Path, table: Path) -> Iterator[_Mount]:
    place = Path(os.path.realpath(path))
    with suppress(OSError):
        for line in os.fsdecode(table.read_bytes()).splitlines():
            if len(fields := line.split()) >= 4 and not fields[0].startswith("#"):
                point = Path(fields[1].replace(r"\040", " "))
                if place.is_relative_to(point):
                    yield _Mount(point, f"{fields[2]} {fields[0]}", fields[3].split(","))


def require_reachable(path: str | Path) -> None:
    """Raise if the path's disk fails or is not mounted, so that nobody takes it for empty."""
    try:
        os.stat(path)
    except ValueError:  # No file can have that name.
        return
    except OSError as error:
        if may_pass_by_itself(error):
            raise StorageError(f"Cannot reach {path}: {error.strerror}. Check its disk.") from None
    for mount in _mounts_above(path, DECLARED):
        with suppress(OSError):
            if not os.listdir(mount.point) and not os.path.ismount(mount.point):
                raise StorageError(
                    f"{mount.point} is an empty mount point of {DECLARED}, so {path} cannot be "
                    "reached. Mount that disk."
                )


def check_features(scratch: Path) -> None:
    """Try, in this new folder, what a run needs of its disk. Warn of what no trial can show."""
    folder, feature = scratch.parent, "create files"
    try:
        (scratch / "a").mkdir(parents=True)
        (scratch / "a/file").write_bytes(b".")
        feature = "append to a file"
        with (scratch / "a/file").open("ab") as file:
            file.write(b".")
        feature = "rename a file over another"
        (scratch / "a/other").touch()
        (scratch / "a/file").replace(scratch / "a/other")
        feature = "rename a folder"
        (scratch / "a").rename(scratch / "b")
    except OSError as error:  # Any other failure is for the first real write to report.
        if error.errno in _UNSUPPORTED and feature != "create files":
            raise UserError(
                f"The disk of {folder} cannot {feature} ({error.strerror}). {_INSTEAD}"
            ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)

    mount = _mount_of(folder)
    if mount and (program := _BUCKET_MOUNTS.search(mount.kind)):
        log.warning(
            "%s is a bucket that %s shows as a disk. It may rename a folder file by file, so a "
            "kill can damage the save in progress. %s",
            mount.point,
            program[0],
            _INSTEAD,
        )


def has_local_locks(folder: Path) -> bool:
    """Whether a lock there keeps out only this node's processes."""
    mount = _mount_of(folder)
    return bool(mount and (_LOCAL_LOCKS & {*mount.options} or _BUCKET_MOUNTS.search(mount.kind)))


def _mount_of(folder: Path) -> _Mount | None:
    mounts = sorted(_mounts_above(folder, MOUNTED), key=lambda mount: len(mount.point.parts))
    return mounts[-1] if mounts else None
