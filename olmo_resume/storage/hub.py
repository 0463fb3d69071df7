"""Files of the Hugging Face Hub, fetched into its usual cache. Callers `require` the package.

A name stands for one commit from its first use to the end of `one_commit_each`. The ranks of a job
ask the hub about each file once between them, and one rank of each node downloads it.
"""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from olmo_resume.errors import StorageError
from olmo_resume.storage.files import write_atomically
from olmo_resume.storage.retry import TransientError, may_pass, with_retries

log = logging.getLogger(__name__)
T = TypeVar("T")

SCHEME = "hf://"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SECONDS_WITHOUT_NETWORK = 5  # Not for longer: the name may be a mistyped path.
_COMMIT = re.compile(r"[0-9a-f]{40}")


class Once(Protocol):
    """Runs the work in one process of the job, or of each node, and gives the others its result."""

    def __call__(self, key: str, work: Callable[[], T], *, each_node: bool) -> T: ...


def _alone(key: str, work: Callable[[], T], *, each_node: bool) -> T:
    return work()


@dataclass
class _Scope:
    once: Once = _alone
    commits: dict[str, str] = field(default_factory=dict)  # By `name@revision`.
    snapshots: dict[tuple[str, str], "Snapshot"] = field(default_factory=dict)


_scopes: list[_Scope] = []


@contextmanager
def one_commit_each(once: Once | None = None) -> Iterator[None]:
    """Spans a job, whose ranks share work through `once`, or else a call, which joins any job."""
    _scopes.append(_Scope(once) if once else _scope())
    try:
        yield
    finally:
        _scopes.pop()


def _scope() -> _Scope:
    return _scopes[-1] if _scopes else _Scope()


def commits() -> dict[str, str]:
    """The commit that each `name@revision` stands for so far."""
    return dict(_scope().commits)


def pin(recorded: Mapping[str, str]) -> None:
    """From here on, take these names for the commits that `commits` once gave."""
    _scope().commits |= {key: each for key, each in recorded.items() if _COMMIT.fullmatch(each)}


def at_its_commit(location: str) -> str:
    """A name that has been opened, with the commit that it stands for. Any other place as it is."""
    key = _key_of(location)
    commit = _scope().commits.get(key)
    return f"{SCHEME}{key.partition('@')[0]}@{commit}" if commit else location


def _key_of(location: str) -> str:
    name, _, revision = location.removeprefix(SCHEME).partition("@")
    return f"{name}@{revision or 'main'}"


class _UnansweredError(Exception):
    """The hub is out of reach or busy, and the cache is to stand in for it."""


@dataclass
class Snapshot:
    """One commit of one repository.

    FileNotFoundError, whose text is the hub's answer, means that asking again will not help.
    """

    name: str
    commit: str
    followed: str | None = None  # The branch or tag that the hub has just said is at this commit.
    _answered: bool = False
    _from_cache: bool = False

    @classmethod
    def of(cls, location: str, file: str) -> "Snapshot":
        """The repository `name` or `name@revision`, which must hold `file`."""
        scope = _scope()
        key = _key_of(location)
        name, _, revision = key.partition("@")
        commit, fresh = scope.commits.get(key), False
        if commit is None and _COMMIT.fullmatch(revision):
            commit = revision
        elif commit is None:
            resolve = partial(_resolve, name, revision, file)
            found = scope.once(f"commit/{key}/{file}", resolve, each_node=False)
            # Another rank may have been first, with another file.
            commit, fresh = scope.once(f"commit/{key}", lambda: found, each_node=False)
        scope.commits[key] = commit
        snapshot = cls(name, commit, revision if fresh else None, _answered=fresh)
        return scope.snapshots.setdefault((key, commit), snapshot)

    def __str__(self) -> str:
        return f"{self.name}@{self.commit}"

    def file(self, file: str) -> Path:
        return self._fetch(file, may_go_without=False)

    def optional(self, file: str) -> Path | None:
        """None if the commit lacks it. With no network at all, the cache's copy says that."""
        try:
            return self._fetch(file, may_go_without=not self._answered)
        except FileNotFoundError:
            return None

    def weights(self) -> None:
        """Fetch the first kind of weights that the commit holds. Their reader names any gap."""
        for file in (stem + end for stem in WEIGHT_FILES for end in ("", ".index.json")):
            if path := self.optional(file):
                with suppress(FileNotFoundError):
                    for shard in _shards_in(path) if file.endswith(".json") else ():
                        self.file(shard)
                return
        if self._from_cache:
            raise StorageError(
                f"The weights of {self} are not on this machine, and the Hugging Face Hub cannot "
                "be reached. Check the network, or download them with `hf download`."
            )

    def names(self) -> list[str]:
        """The paths of its files, or none from a hub that does not list them."""
        # Some mirrors list only the newest commit. The files themselves still come from this one.
        for revision in () if self._from_cache else (self.commit, None):
            ask = partial(_list, self.name, revision, may_go_without=not self._answered)
            with suppress(FileNotFoundError, _UnansweredError):
                return _scope().once(f"list/{self.name}@{revision}", ask, each_node=False)
        return []

    def _fetch(self, file: str, *, may_go_without: bool) -> Path:
        import huggingface_hub as hub

        once = _scope().once
        cached = hub.try_to_load_from_cache(self.name, file, revision=self.commit)
        if cached is not None and not isinstance(cached, str):  # It also knows what a commit lacks.
            raise FileNotFoundError("HTTP 404")
        if cached is None:
            if may_go_without and self._from_cache:
                raise FileNotFoundError("not in the cache")
            ask = partial(_ask, self.name, self.commit, file, may_go_without=may_go_without)
            try:
                once(f"has/{self}/{file}", ask, each_node=False)
            except _UnansweredError as answer:
                log.warning(
                    "The Hugging Face Hub cannot be reached (%s), so %s is taken to hold only the "
                    "files that are in the cache.",
                    answer,
                    self,
                )
                self._from_cache = True
                raise FileNotFoundError("not in the cache") from None
            self._answered = True
            download = partial(_download, self.name, self.commit, file)
            once(f"fetch/{self}/{file}", download, each_node=True)
            cached = download()  # That takes no request, unless this rank has a cache of its own.
        if self.followed:
            self._note_revision(Path(cached).parents[file.count("/") + 2], self.followed)
        return Path(cached)

    def _note_revision(self, repository: Path, revision: str) -> None:
        """As the client does for a download by name, so that the name works with no network."""
        self.followed, path = None, repository / "refs" / revision
        with suppress(OSError):  # The cache may be read-only.
            if not path.is_file() or path.read_text() != self.commit:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, self.commit, durable=False)


def _shards_in(index: Path) -> list[str]:
    try:
        return sorted({str(file) for file in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError):
        return []


def _resolve(name: str, revision: str, file: str) -> tuple[str, bool]:
    """The commit, and whether the hub gave it. The cache stands in for a hub that does not."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HFValidationError

    try:
        cached = hub.try_to_load_from_cache(name, file, revision=revision)
    except HFValidationError:
        raise FileNotFoundError("not a valid name") from None
    kept = Path(cached).parent.name if isinstance(cached, str) else None
    try:
        commit = _ask(name, revision, file, may_go_without=bool(kept), even_if_busy=True)
    except (FileNotFoundError, _UnansweredError):
        if kept is None:
            raise
        return kept, False
    if not _COMMIT.fullmatch(commit or ""):
        raise StorageError(f"The hub names no commit for {SCHEME}{name}. Check HF_ENDPOINT.")
    return commit, True


def _ask(name: str, revision: str, file: str, **patience: bool) -> str:
    """The file's commit. One request with no retries, so that a wrong name fails quickly."""
    import huggingface_hub as hub

    def request() -> Any:
        url = hub.hf_hub_url(name, file, revision=revision)
        return hub.get_hf_file_metadata(url, timeout=10).commit_hash

    return _request(f"{name}/{file}", request, **patience)


def _list(name: str, revision: str | None, **patience: bool) -> list[str]:
    import huggingface_hub as hub

    request = partial(hub.HfApi().model_info, name, revision=revision, timeout=10)
    return [file.rfilename for file in _request(name, request, **patience).siblings or ()]


def _request(
    what: str, request: Callable[[], T], *, may_go_without: bool, even_if_busy: bool = False
) -> T:
    from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled

    began = time.monotonic()

    def attempt() -> T:
        try:
            return request()
        except HFValidationError:
            raise FileNotFoundError("not a valid name") from None
        except Exception as error:  # The client's errors have no common base.
            status = getattr(getattr(error, "response", None), "status_code", None)
            answer = f"HTTP {status}" if status else type(error).__name__
            lasting = not may_pass(status) if status else isinstance(error, OfflineModeIsEnabled)
        if lasting:
            raise FileNotFoundError(answer)
        if may_go_without and (even_if_busy or not status):
            raise _UnansweredError(answer)
        if not status and time.monotonic() - began > _SECONDS_WITHOUT_NETWORK:
            raise StorageError(
                f"{what} is not on this machine, and the Hugging Face Hub cannot be reached "
                f"({answer}). If it is a path, check its spelling; if not, check the network."
            )
        raise TransientError(answer)

    return with_retries("read", SCHEME + what, attempt)


def _download(name: str, commit: str, file: str) -> str:
    import huggingface_hub as hub

    try:
        return str(hub.hf_hub_download(name, file, revision=commit))
    except Exception as error:  # The client's errors have no common base.
        raise StorageError(
            f"Cannot download {SCHEME}{name}/{file} ({type(error).__name__}). Start again, or "
            "download it with `hf download` and pass the folder."
        ) from None
