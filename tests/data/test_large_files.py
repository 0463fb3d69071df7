"""Files that no start reads whole. Here that is any of more than 32,768 tokens."""

import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from olmo_resume.commands.prepare import prepare
from olmo_resume.config import DataConfig
from olmo_resume.data import arrays, identity
from olmo_resume.data.dataset import index_data
from olmo_resume.data.hashes import hasher, remote_files
from olmo_resume.data.hashes.claims import compare_copies, with_hashes
from olmo_resume.errors import DataError, StorageError
from olmo_resume.train import main
from olmo_resume.trainer.data import hashes as data_hashes
from olmo_resume.trainer.data.hashes import DataHashes
from tests.data.helpers import as_stored, dataset, model, surveyed, tokens, write
from tests.data.servers import Mirrors, serving
from tests.runs import Lab, assert_same_run

TOKENS, BETWEEN_SAMPLES = 400_000, 51_000
EXACT = "This is an exact continuation"


def large(arguments):
    identity.WHOLE_FILE_BYTES = 0
    return main(arguments)


def huge(arguments):
    """No start waits for a hash, and none is known before the job's last save."""
    data_hashes.START_BYTES, ended = 0, threading.Event()
    take_hash, confirm = hasher.Hasher._hash, DataHashes.confirm
    hasher.Hasher._hash = lambda *each: take_hash(*each) if ended.wait(100) else None
    DataHashes.confirm = lambda self: (ended.set(), confirm(self))
    data_hashes.END_SECONDS = 0.01
    return large(arguments)


def flip(path, dtype="uint16"):
    """Change one value that no sample sees. Twice is no change."""
    values = np.fromfile(path, dtype)
    values[BETWEEN_SAMPLES] ^= 1
    values.tofile(path)


def ids(seed=0):
    return np.random.default_rng(seed).integers(0, 100, TOKENS, "uint16")


def test_only_other_content_is_refused_and_it_stays_refused(tmp_path):
    web, math = (write(tmp_path / name, ids(seed)) for seed, name in enumerate(["web", "math"]))
    mask = write(tmp_path / "mask", np.ones(TOKENS, bool))
    sources = {"web": {"paths": [web]}, "math": {"paths": [math], "label_mask_paths": [mask]}}
    lab = Lab(tmp_path, data={"paths": None, "sources": sources}, max_duration=4)
    lab.train("run", "--stop_at=1", work=large, ranks=1)
    shutil.rmtree(lab / "run/train_data")
    flip(web)
    flip(mask, "uint8")
    for _ in range(2):
        output = lab.resume("run", work=large, ranks=1, exit_code=2)
        assert all(
            f"{path} has the same length but other content" in output for path in (web, mask)
        )
    flip(web)
    flip(mask, "uint8")
    moved = f"--data.sources.math.paths=[{shutil.move(math, tmp_path / 'moved')}]"
    assert EXACT in lab.resume("run", moved, "--stop_at=2", work=large, ranks_per_node=1)
    flip(web)
    accepted = "--data.on_change=continue"
    assert "now a branch" in lab.resume("run", moved, accepted, "--stop_at=3", work=large, ranks=1)
    assert EXACT in lab.resume("run", moved, work=large, ranks=1)


def test_a_change_that_is_found_late_ends_the_job_and_its_steps_are_not_kept(tmp_path):
    lab = Lab(tmp_path, data={"paths": [path := write(tmp_path / "a", ids())]}, max_duration=3)
    lab.train("whole", ranks=1)
    lab.train("run", "--stop_at=1", work=large, ranks=1)
    flip(path)
    keep = "--save_num_checkpoints_to_keep=1"
    output = lab.resume("run", keep, "--stop_at=2", work=huge, ranks=1)
    assert "must be hashed" in output and EXACT not in output
    output = lab.resume("run", keep, work=huge, exit_code=2)
    assert f"{path} has the same length but other content" in output and EXACT not in output
    flip(path)
    assert "after step 1 read a copy" in lab.resume("run", work=large, ranks=1, exit_code=2)
    lab.train("run", f"--load_path={lab / 'run/step1'}", work=large, ranks=1)
    assert_same_run(lab / "whole", lab / "run")


def test_prepared_parts_are_held_to_their_recorded_hashes(tmp_path):
    (tmp_path / "a.txt").write_bytes((ids() % 26 + 97).astype("uint8").tobytes())
    (path,) = prepare([tmp_path / "a.txt"], "bytes", tmp_path / "data").paths
    assert (found := surveyed([path]).files[0])["prepared"] == found["whole"]
    shape = {"vocab_size": 258, "embedding_size": 264, "eos_token_id": 256}
    lab = Lab(tmp_path, data={"paths": [str(path)]}, model=shape, max_duration=2)
    lab.train("run", "--stop_at=1", work=huge, ranks=1)  # It takes no hash itself.
    flip(path)
    assert "other content" in lab.resume("run", work=large, ranks=1, exit_code=2)
    assert "other content than `prepare` wrote" in lab.train("new", ranks=1, exit_code=2)


def test_an_id_beyond_the_vocabulary_is_known_from_the_record(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("a" * BETWEEN_SAMPLES + "é" + "a" * TOKENS)
    (path,) = prepare([tmp_path / "a.txt"], "bytes", tmp_path / "data", eos_id=10).paths
    monkeypatch.setattr(identity, "WHOLE_FILE_BYTES", 0)
    with pytest.raises(DataError, match="holds the token id 195, says its record"):
        index_data(DataConfig(paths=[str(path)]), model(vocab_size=195))
    assert index_data(DataConfig(paths=[str(path)]), model(vocab_size=196))


def test_a_new_date_with_no_earlier_hash_is_a_doubt_and_no_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "WHOLE_FILE_BYTES", 0)
    saved = as_stored(surveyed([path := write(tmp_path / "a", tokens(TOKENS))]))
    assert not compare_copies(saved, surveyed([path]), 5, {}).doubts
    flip(path)
    assert not identity.differences(saved, surveyed([path]))  # As the other tests assume.
    os.utime(path, (1, 1))
    found = compare_copies(saved, surveyed([path]), 5, {})
    assert path in found.doubts[0] and not (found.objections or found.new_hashes)


def test_a_hashed_file_may_be_touched_during_a_job(tmp_path, monkeypatch):
    whole = surveyed([path := write(tmp_path / "a", tokens(TOKENS))])
    monkeypatch.setattr(identity, "WHOLE_FILE_BYTES", 0)
    data = dataset([path])
    data.use_hashes(with_hashes(whole, {}))
    os.utime(path, (1, 1))
    assert data.read([0]).input_ids[0].tolist() == tokens(TOKENS)[:8].tolist()
    os.utime(path, (2, 2))
    monkeypatch.setattr(arrays._rehashing, "left_bytes", TOKENS)
    with pytest.raises(StorageError, match="just resume"):
        data.read([0])


def test_a_new_etag_is_refused_until_it_is_vouched_for(tmp_path):
    with serving() as server:
        server.files["/a"] = Path(path := write(tmp_path / "a", ids())).read_bytes()
        lab = Lab(tmp_path, data={"paths": [url := f"{server.url}/a"]}, max_duration=3)
        lab.train("run", "--stop_at=1", ranks=1)
        strict, vouched = dataset([url]), dataset([url], on_change="continue")
        flip(path)
        server.files["/a"] = Path(path).read_bytes()
        with pytest.raises(StorageError, match=r"new ETag.*data\.on_change=continue"):
            strict.read([0])
        assert vouched.read([0]).input_ids[0].tolist() == ids()[:8].tolist()
        output = lab.resume("run", ranks=1, exit_code=2)
        assert "new ETag" in output and "--data.on_change=continue" in output
        assert EXACT not in lab.resume("run", "--data.on_change=continue", "--stop_at=2", ranks=1)
        assert EXACT in lab.resume("run", ranks=1)


def test_a_mirrors_etag_is_no_replacement():
    with serving(Mirrors) as server:
        server.files["/a"] = tokens(TOKENS).tobytes()
        saved = surveyed(paths := [f"{server.url}/a"])
        now = as_stored(saved)
        now.files[0]["stamp"]["version"] = "another mirror's"
        found = compare_copies(saved, now, 5, {})
        assert found.earlier_etags and not remote_files.replaced(found, dataset(paths).arrays)


def each_node_its_own(arguments):
    path = Path(arguments[0]).with_name(f"node-{os.environ['GROUP_RANK']}")
    return large([*arguments, f"--data.paths=[{path}]"])


def test_nodes_whose_own_copies_differ_are_refused(tmp_path):
    write(tmp_path / "node-0", ids())
    flip(write(tmp_path / "node-1", ids()))
    output = Lab(tmp_path).train("run", work=each_node_its_own, ranks_per_node=1, exit_code=2)
    assert "sees other data than rank 0" in output
