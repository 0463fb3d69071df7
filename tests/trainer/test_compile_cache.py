import os
import zipfile
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

from olmo_resume.trainer.callbacks.compile_cache import CompileCache


def job(run, user, compiles=None, **variables):
    """The files that a job of this user finds compiled."""
    environment = mock.patch.dict(os.environ, XDG_STATE_HOME=str(user), LOCAL_RANK="0", **variables)
    with environment, closing(CompileCache(run, publishes=True)) as cache:
        triton = Path(os.environ["TRITON_CACHE_DIR"])
        found = [path.name for path in triton.glob("*")]
        if compiles:
            triton.mkdir(exist_ok=True)
            (triton / compiles).write_text("code")
            cache.after_step(None)
    return found


@pytest.fixture(autouse=True)
def no_shared_cache(monkeypatch):
    monkeypatch.delenv("OLMO_RESUME_COMPILE_CACHE", raising=False)


def test_only_what_this_users_own_jobs_compiled_is_used(tmp_path):
    run, me, stranger = tmp_path / "run", tmp_path / "me", tmp_path / "stranger"
    job(run, stranger, compiles="theirs")
    assert job(run, me, compiles="mine") == []
    assert job(run, me) == ["mine"]
    with zipfile.ZipFile(run / "compile-cache/local-rank-0.zip", "a") as archive:
        archive.writestr("triton/planted", "code")
    assert job(run, me) == []


def test_a_cache_that_the_user_names_outlives_the_home_folder(tmp_path):
    named = {"OLMO_RESUME_COMPILE_CACHE": str(tmp_path / "cache")}
    job(tmp_path / "run", tmp_path / "one container", compiles="mine", **named)
    assert job(tmp_path / "run", tmp_path / "the next", **named) == ["mine"]
