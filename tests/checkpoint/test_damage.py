import errno
import json
import os
import random
import shutil

import pytest

from olmo_resume.checkpoint import manifest
from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.checkpoint.shardfile import ShardFile, block_checksums
from olmo_resume.checkpoint.source import Description
from olmo_resume.commands.inspect.describe import inspect
from olmo_resume.distributed.shards import Shard
from olmo_resume.errors import (
    CheckpointError,
    DamagedCheckpointError,
    OlmoResumeError,
    StorageError,
)
from olmo_resume.progress import Progress
from tests.checkpoint.helpers import (
    fill,
    flip,
    is_native,
    loader,
    make_store,
    names,
    resume,
    save,
    whole_state,
)
from tests.ranks import on_ranks

SHARD = "shard-00001.safetensors"


def zero_a_range(path):
    with path.open("r+b") as file:
        file.seek(150_000)
        file.write(bytes(4096))


def link_out(path):
    path.symlink_to(path.rename(path.parent.parent / "outside"))


def make_a_pipe(path):
    path.unlink()
    os.mkfifo(path)


def copy_from(relative):
    return lambda path: shutil.copy(path.parent / relative, path)


# The file, what happens to it, and what the message must say.
DAMAGE = {
    "flipped bit": (SHARD, flip, "fails its checksum in bytes"),
    "flipped header bit": (SHARD, lambda path: flip(path, 300), "in bytes 0 to"),
    "flipped table bit": (SHARD, lambda path: flip(path, -1), "checksum in the manifest"),
    "zeroed range": (SHARD, zero_a_range, "in bytes 131,072 to 262,144"),
    "truncated": (SHARD, lambda path: os.truncate(path, 1000), "holds 1,000 bytes"),
    "missing": (SHARD, os.unlink, "is missing"),
    "other step": (SHARD, copy_from(f"../step1/{SHARD}"), "step 1 of this run"),
    "other run": (SHARD, copy_from(f"../../other/step2/{SHARD}"), "step 2 of another run"),
    "other rank": (SHARD, copy_from("shard-00000.safetensors"), "were saved"),
    "link out": (SHARD, link_out, "not a plain file"),
    "pipe": (SHARD, make_a_pipe, "not a plain file"),
    "broken manifest": ("manifest.json", flip, "fails its checksum"),
    "empty manifest": ("manifest.json", lambda path: os.truncate(path, 0), "fails its checksum"),
    "missing manifest": ("manifest.json", os.unlink, "is missing"),
}


def _meet_each_kind(world, root):
    fill(world, root / "good", [1, 2])
    save(make_store(world, root / "other"), world, 2, run_id="other")
    for kind, (name, harm, message) in DAMAGE.items():
        run = root / kind
        if world.rank == 0:
            shutil.copytree(root / "good", run, symlinks=True)
            harm(run / "step2" / name)
            (problem,) = inspect(str(run), check=True)["damage"]
            assert name in problem and message in problem, problem
        store = make_store(world, run)
        for named in ("step2", "latest"):
            with pytest.raises(DamagedCheckpointError, match=f"{name} .*{message}"):
                store.restore(str(run / named), loader(world))
        assert make_store(world, root / "new").restore(str(run), loader(world)) == 1
        assert store.steps() == [1, 2], "a folder that is not ours was changed"
        assert store.restore_newest(loader(world)) == 1
        (notice,) = store.poll()
        assert (notice.event, notice.step) == ("damage", 2) and message in notice.fields["detail"]
        assert (store.steps(), names(run / "damaged")) == ([1], ["step2"])
        assert os.readlink(run / "latest") == "step1"


def test_each_kind_of_damage_is_named_refused_and_fallen_back_from_by_all_ranks(tmp_path):
    on_ranks(2, _meet_each_kind, tmp_path)


def test_a_fallback_is_loud(world, tmp_path, caplog):
    fill(world, tmp_path, [1, 2])
    flip(tmp_path / "step2/shard-00000.safetensors")
    assert resume(world, tmp_path) == 1
    assert "STEP 2 IS DAMAGED" in caplog.text and "damaged/step2" in caplog.text


def test_when_all_are_damaged_no_start_ever_begins_anew(world, tmp_path):
    fill(world, tmp_path, [1, 2])
    flip(tmp_path / "step1/shard-00000.safetensors")
    (tmp_path / "step2/manifest.json").unlink()
    for _ in range(2):
        with pytest.raises(DamagedCheckpointError, match="All 2 checkpoints"):
            resume(world, tmp_path)
    assert is_native(tmp_path)
    flip(tmp_path / "step1/shard-00000.safetensors")
    assert resume(world, tmp_path) == 1


def test_a_failed_read_is_not_damage(world, tmp_path, monkeypatch):
    fill(world, tmp_path, [1, 2])
    read = os.preadv

    def fail_in_the_data(descriptor, buffers, offset):
        if len(buffers[0]) > 200_000:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", fail_in_the_data)
    with pytest.raises(StorageError, match=r"step2.*Input/output error"):
        resume(world, tmp_path)
    assert names(tmp_path) == ["latest", "step1", "step2"]


@pytest.mark.parametrize("rewrite", [str, lambda text: json.dumps(json.loads(text), indent=1)])
def test_a_newer_format_is_refused_by_name_and_left_alone(world, tmp_path, rewrite):
    fill(world, tmp_path, [1, 2])
    path = tmp_path / "step2/manifest.json"
    path.write_text(rewrite(path.read_text().replace('"format_version": 1', '"format_version": 2')))
    with pytest.raises(CheckpointError, match=r"format version 2.*Upgrade") as raised:
        resume(world, tmp_path)
    assert not isinstance(raised.value, DamagedCheckpointError)
    fill(world, tmp_path, [3], keep=1)
    assert names(tmp_path) == ["latest", "step2", "step3"]


def tiny_checkpoint(world, folder):
    store, state = make_store(world, folder), whole_state(1)
    tensors = {name: Shard(t, tuple(t.shape)) for name, t in state.items() if t.numel() < 99}
    store.save(Description(Progress(1), "run"), tensors, b"state", ephemeral=False)
    store.close()
    return folder / "step1"


def test_no_bit_of_a_manifest_and_no_byte_of_a_shard_is_unchecked(world, tmp_path):
    folder = tiny_checkpoint(world, tmp_path)
    content = (folder / "manifest.json").read_bytes()
    for bit in range(8 * len(content)):
        changed = (int.from_bytes(content) ^ 1 << bit).to_bytes(len(content))
        with pytest.raises(DamagedCheckpointError):
            manifest.decode(changed, "manifest.json")
    good, path = manifest.read_manifest(str(folder)), folder / "shard-00000.safetensors"
    with path.open("r+b", buffering=0) as file:
        for at, byte in enumerate(path.read_bytes()):
            os.pwrite(file.fileno(), bytes([byte ^ 1 << at % 8]), at)
            with pytest.raises(DamagedCheckpointError):
                ShardFile(str(path), good, 0).check()
            os.pwrite(file.fileno(), bytes([byte]), at)
    ShardFile(str(path), good, 0).check()


def reseal(folder, document):
    """Write a manifest whose checksums hold, whatever it says."""
    head = {key: document[key] for key in list(document)[2:12]}
    body = {key: document[key] for key in list(document)[12:]}
    rest = f"{json.dumps(head)[1:-1]},\n{json.dumps(body)[1:]}\n"
    (folder / "manifest.json").write_bytes(manifest.seal(rest.encode()))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("files", {"../outside": {"size": 9, "checksum": ""}}, "not this checkpoint's shards"),
        ("parts", json.loads('{"a":' * 40 + "0" + "}" * 40), "nests more than"),
        ("tensors", {"x": {"shape": [1, 10**12], "dtype": "int8", "runs": [[0, 1, 1]]}}, "add up"),
        ("tensors", {"x": {"shape": [2], "dtype": "int8", "runs": [[0, 2, 1]]}}, "do not cover"),
    ],
)
def test_a_manifest_that_lies_is_refused(world, tmp_path, key, value, message):
    folder = tiny_checkpoint(world, tmp_path)
    document = json.loads((folder / "manifest.json").read_text())
    reseal(folder, document)
    open_checkpoint(folder)
    reseal(folder, document | {key: value})
    with pytest.raises(DamagedCheckpointError, match=message):
        open_checkpoint(folder)


def test_a_huge_manifest_is_refused(world, tmp_path):
    folder = tiny_checkpoint(world, tmp_path)
    os.truncate(folder / "manifest.json", 10**11)
    with pytest.raises(DamagedCheckpointError, match="larger than"):
        open_checkpoint(folder)


def mutated(document, generator):
    document = node = json.loads(json.dumps(document))
    while True:
        key = generator.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key]) or generator.random() < 0.2:
            node[key] = generator.choice(
                [None, -1, 0, 1, 7, 2**62, 2**70, 1.5, "", [], {}, [[]], True]
            )
            return document
        node = node[key]


def test_nonsense_under_good_checksums_gives_only_our_errors(world, tmp_path):
    folder, generator, refused = tiny_checkpoint(world, tmp_path), random.Random(0), 0
    path = folder / "shard-00000.safetensors"
    document, image = json.loads((folder / "manifest.json").read_text()), path.read_bytes()
    length = int.from_bytes(image[:8], "little")
    for turn in range(600):
        header = json.loads(image[8 : 8 + length])
        header = json.dumps(mutated(header, generator) if turn % 2 else header, separators=",:")
        body = image[:8] + header.encode().ljust(length) + image[8 + length : -8]
        table = block_checksums(memoryview(body), document["block_bytes"])
        path.write_bytes(body + table)
        document["files"][path.name]["checksum"] = manifest.checksum(table)
        reseal(folder, document if turn % 2 else mutated(document, generator))
        try:
            inspect(str(tmp_path), check=True)
            source = open_checkpoint(folder)
            for name in source.specs:
                source.read(name)
            source.rank_state(0)
        except OlmoResumeError:
            refused += 1
    assert 300 < refused < 600


def test_a_resharded_load_reads_little_more_than_its_rows(world, tmp_path, monkeypatch):
    store, tensor = make_store(world, tmp_path), whole_state(0)["model/wide"].repeat(64, 1)
    store.save(Description(Progress(1)), {"x": Shard(tensor, tensor.shape)}, b"", ephemeral=False)
    store.close()
    counts, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(read(*args)) or counts[-1])
    source = open_checkpoint(tmp_path)
    for start, stop in [(1000, 1101), (17, 6000)]:
        counts.clear()
        assert source.read_rows("x", start, stop).equal(tensor[start:stop])
        assert sum(counts) < tensor[start:stop].nbytes + 4 * source.manifest.block_bytes
