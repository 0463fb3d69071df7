"""Folders that were merged by hand, cut short or tampered with are refused by name."""

import json
import os
import pickle
import random
import shutil
import zipfile

import pytest
import torch

from olmo_resume.compat.detect import open_foreign
from olmo_resume.compat.huggingface.writer import write_hf
from olmo_resume.compat.olmo.writer import write_unsharded
from olmo_resume.data.tokenizer import load_tokenizer
from olmo_resume.errors import CheckpointError, DamagedCheckpointError
from tests.compat.support import (
    FORMATS,
    OLMO2,
    InMemory,
    assert_same_bits,
    edit,
    rows_of,
    tensors_of,
)


def assert_refused(folder, message, error=DamagedCheckpointError):
    with pytest.raises(error, match=message):
        tensors_of(open_foreign(folder))


@pytest.mark.parametrize(
    ("format", "file"),
    [
        ("unsharded", "model.pt"),
        ("unsharded", "train.pt"),
        ("olmo_core", "model/rank_1.safetensors"),
        ("olmo_core", "optim/rank_1.safetensors"),
        ("olmo_core", "model/metadata.json"),
        ("olmo_core", "optim/metadata.json"),
        ("olmo_core", "train/rank0.pt"),
        ("torch_new", "model_and_optim/__1_0.distcp"),
        ("torch_new", "model_and_optim/.metadata"),
        ("torch_legacy", "rank0.pt"),
        ("torch_legacy", "rank1.pt"),
        ("local", "model/rank1.pt"),
        ("local", "optim/rank0.pt"),
        ("local", "metadata.yaml"),
    ],
)
def test_a_missing_file_is_named_on_opening(copy_of, format, file):
    ((folder := copy_of(format)) / file).unlink()
    with pytest.raises(DamagedCheckpointError, match=file):
        open_foreign(folder)


@pytest.mark.parametrize(
    ("format", "file"),
    [
        ("olmo_core", "model/rank_{}.safetensors"),
        ("olmo_core", "optim/rank_{}.safetensors"),
        ("torch_new", "model_and_optim/__{}_0.distcp"),
        ("torch_legacy", "rank{}.pt"),
        ("local", "model/rank{}.pt"),
        ("local", "optim/rank{}.pt"),
    ],
)
def test_one_ranks_file_under_anothers_name(copy_of, format, file):
    folder = copy_of(format)
    shutil.copyfile(folder / file.format(0), folder / file.format(1))
    assert_refused(folder, file.format(1))


@pytest.mark.parametrize("format", ["olmo_core", "torch_new", "local"])
def test_ranks_at_different_steps(copy_of, format):
    edit((folder := copy_of(format)) / "train/rank1.pt", lambda s: s.update(global_step=16))
    assert_refused(folder, "rank1.pt: its global_step is 16, against 15")
    (folder / "train/rank1.pt").unlink()
    assert any("1 of its 2 train/rankN.pt" in note for note in open_foreign(folder).notes)


def test_torch_legacy_ranks_at_different_steps(copy_of):
    file = copy_of("torch_legacy") / "rank1.pt"
    with zipfile.ZipFile(file) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in records.items():
            if name.endswith("data.pkl"):
                at = content.index(b"K\x0f", content.index(b"global_step"))
                content = content[:at] + b"K\x10" + content[at + 2 :]
            archive.writestr(name, content)
    assert_refused(file.parent, "rank1.pt: its global_step is 16, against 15")


def test_local_optimizer_of_another_step(copy_of):
    def advance(optimizer):
        for state in optimizer["state"].values():
            state["step"] += 1

    edit((folder := copy_of("local")) / "optim/rank1.pt", advance)
    assert_refused(folder, "optim/rank1.pt: Adam's step count .* is 17, against 16")


def test_unsharded_files_of_different_steps_get_a_note(copy_of):
    edit((folder := copy_of("unsharded")) / "train.pt", lambda state: state.update(global_step=9))
    assert any("16 steps and the trainer 9" in note for note in open_foreign(folder).notes)


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq", "step"])
def test_missing_optimizer_state_is_never_a_default(copy_of, key):
    name = "transformer.ln_f.weight"
    edit((folder := copy_of("unsharded")) / "optim.pt", lambda saved: saved["state"][name].pop(key))
    assert_refused(folder, f"{name} is missing")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rank_0.safetensors": [[0, 4000]]}, "4,000 to 4,096 of model/transformer.wte"),
        ({"rank_0.safetensors": [[0, 9], [10, 4096]]}, "9 to 10 of model/transformer.wte"),
        ({"rank_0.safetensors": [[0, 4097]]}, "runs past"),
        ({"rank_1.safetensors": [[4000, 4096]]}, "overlaps"),
        ({"rank_1.safetensors": [[0, 4096]]}, "overlaps"),
        ({"../optim/rank_0.safetensors": [[0, 1]]}, "outside the checkpoint"),
    ],
)
def test_an_index_with_gaps_overlaps_or_escapes(copy_of, change, message):
    index = copy_of("olmo_core") / "model" / "metadata.json"
    metadata = json.loads(index.read_text())
    specs = metadata["tensors"]["transformer.wte.weight"]["shard_spec_per_file"]
    specs.update({file: {"flattened_offsets": ranges} for file, ranges in change.items()})
    index.write_text(json.dumps(metadata))
    assert_refused(index.parent.parent, message)


@pytest.mark.parametrize("format", ["unsharded", "torch_new", "torch_legacy", "local"])
@pytest.mark.parametrize("ranks", [1, 3, 7])
def test_zeroed_bytes_are_found_by_some_rank(copy_of, format, ranks):
    folder = copy_of(format)
    row = open_foreign(folder).read("model/transformer.blocks.1.ff_proj.weight")[100]
    row = row.numpy().tobytes()
    (file,) = (f for f in folder.rglob("*") if f.is_file() and row in f.read_bytes())
    file.write_bytes(file.read_bytes().replace(row, bytes(len(row))))
    with pytest.raises(
        DamagedCheckpointError, match=f"{file.name}: .* do not match their checksum"
    ):
        for rank in range(ranks):
            source = open_foreign(folder)
            source.load(rows_of(source, rank, ranks))


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("format", "file"),
    [
        ("unsharded", "model.pt"),
        ("unsharded", "train.pt"),
        ("torch_legacy", "rank1.pt"),
        ("local", "optim/rank1.pt"),
        ("torch_new", "model_and_optim/.metadata"),
    ],
)
def test_a_pickle_cannot_run_code(copy_of, tmp_path, format, file):
    folder, payload = copy_of(format), {"epoch": MakesFolder(tmp_path / "made")}
    if file.endswith(".pt"):
        torch.save(payload, folder / file)
    else:
        (folder / file).write_bytes(pickle.dumps(payload))
    assert_refused(folder, "mkdir.*not on the allow-list", CheckpointError)
    assert not (tmp_path / "made").exists()


def test_getattr_in_a_pickle_reaches_one_class_only(copy_of):
    folder = copy_of("torch_new")
    content = b"cbuiltins\ngetattr\n(cpathlib\nPosixPath\nV__new__\ntR."
    (folder / "model_and_optim" / ".metadata").write_bytes(content)
    assert_refused(folder, "not on the allow-list", CheckpointError)


def damage(content, generator):
    at = generator.randrange(min(len(content), generator.choice([200, 5000, 10**9])))
    at = generator.choice([at, len(content) - 1 - at])
    return generator.choice(
        [
            content[:at],
            content[:at] + bytes([content[at] ^ 1 << generator.randrange(8)]) + content[at + 1 :],
            content[:at] + generator.randbytes(8) + content[at + 8 :],
        ]
    )


@pytest.mark.parametrize("format", [*FORMATS, "ours", "hf"])
def test_random_damage_gives_only_our_errors(copy_of, tmp_path, format):
    folder, made = tmp_path / "made", InMemory(OLMO2)
    if format == "ours":
        write_unsharded(made, folder)
    elif format == "hf":
        write_hf(made, made.config.model, load_tokenizer("bytes"), folder)
    else:
        folder = copy_of(format)
    good, generator, refusals = tensors_of(open_foreign(folder)), random.Random(format), 0
    unread = ("tokenizer", "generation")  # No tensor depends on these.
    files = sorted(x for x in folder.rglob("*") if x.is_file() and not x.name.startswith(unread))
    for _ in range(int(os.environ.get("DAMAGE_TRIALS", 25))):
        original = (file := generator.choice(files)).read_bytes()
        file.write_bytes(damage(original, generator))
        try:
            found = tensors_of(open_foreign(folder))
        except CheckpointError as error:
            assert str(folder) in str(error) and str(error).isprintable()
            refusals += 1
        else:
            if file.suffix in (".pt", ".distcp"):  # These have checksums.
                assert_same_bits(found, good)
        file.write_bytes(original)
    assert refusals >= 3
