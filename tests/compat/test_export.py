"""`olmo-resume export`, and the unsharded checkpoints that it and the trainer write."""

import errno
import json
import weakref

import pytest
import torch
import yaml
from safetensors.torch import load_file

from olmo_resume.checkpoint.source import TensorSpec
from olmo_resume.commands.export import writing as tool
from olmo_resume.commands.main import main
from olmo_resume.compat.detect import open_foreign
from olmo_resume.compat.olmo.config import read_config
from olmo_resume.compat.olmo.writer import write_unsharded
from olmo_resume.config import load_config
from olmo_resume.errors import DamagedCheckpointError, StorageError, UserError
from olmo_resume.storage import drafts
from tests.compat.support import FORMATS, OLMO2, InMemory, assert_same_bits, edit, tensors_of

KINDS = ["safetensors", "olmo", "hf"]


@pytest.fixture
def source(monkeypatch):
    """What every export in the test reads."""
    made = InMemory(OLMO2)
    monkeypatch.setattr(tool, "open_any", lambda location: made)
    return made


def export(checkpoint, out, *options):
    return main(["export", str(checkpoint), str(out), *options])


@pytest.mark.parametrize("format", FORMATS)
def test_safetensors_has_olmos_bare_names(golden, tmp_path, capsys, format):
    assert export(golden / FORMATS[format], tmp_path / "out", "--format", "safetensors") == 0
    expected = torch.load(golden / FORMATS["unsharded"] / "model.pt")
    assert_same_bits(load_file(tmp_path / "out" / "model.safetensors"), dict(expected))
    assert "Wrote step 15" in capsys.readouterr().out


def test_each_export_can_be_exported_again(source, tmp_path, monkeypatch):
    tool.export("memory", tmp_path / "0", "olmo")
    monkeypatch.undo()
    for number, kind in enumerate(["safetensors", "hf", "olmo", "hf", "safetensors"]):
        options = ["--format", kind, *(["--tokenizer=bytes"] if kind == "hf" else [])]
        assert export(tmp_path / str(number), tmp_path / str(number + 1), *options) == 0
    assert_same_bits(load_file(tmp_path / "5" / "model.safetensors"), source.of_kind("model"))


def test_dtype_rounds_the_weights(source, tmp_path):
    assert export("memory", tmp_path / "out", "--dtype=bfloat16") == 0
    expected = {name: tensor.bfloat16() for name, tensor in source.of_kind("model").items()}
    assert_same_bits(load_file(tmp_path / "out" / "model.safetensors"), expected)


def test_dtype_spares_integers_and_makes_no_weight_infinite(source, tmp_path, capsys):
    source.tensors["model/count"] = torch.tensor([100_001])
    source.specs["model/count"] = TensorSpec((1,), "int64")
    assert export("memory", tmp_path / "out", "--dtype=float16") == 0
    assert load_file(tmp_path / "out" / "model.safetensors")["count"].tolist() == [100_001]
    source.tensors["model/transformer.wte.weight"][3, 0] = 70_000
    assert export("memory", tmp_path / "large", "--dtype=float16") == 2
    assert "wte.weight holds values too large for float16" in capsys.readouterr().err
    assert not (tmp_path / "large").exists()


@pytest.mark.parametrize("group_size", [1, 2])
def test_our_unsharded_checkpoint_keeps_everything(tmp_path, group_size):
    averages = {"transformer.blocks.1.ff_out.weight": 0.1}  # Not a float32.
    source = InMemory(OLMO2 | {"block_group_size": group_size}, auxiliary_loss_multiplier=1e-5)
    source.with_parts(optimizer={"updates": 8, "grad_norm_averages": averages}, more=[1e-300])
    write_unsharded(source, tmp_path / "out")
    back = open_foreign(tmp_path / "out")
    assert back.description == source.description
    assert_same_bits(tensors_of(back), source.tensors)
    assert [back.rank_state(rank) for rank in range(4)] == [b"first", b"", b"\xff", None]
    assert back.notes == ()
    names = torch.load(tmp_path / "out" / "model.pt")
    assert ("transformer.block_groups.0.1.ff_out.weight" in names) == (group_size == 2)


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_reads_what_we_write(tmp_path, mmap):
    write_unsharded(source := InMemory(OLMO2), tmp_path / "out")
    weights = torch.load(tmp_path / "out" / "model.pt", mmap=mmap)
    assert_same_bits(weights, source.of_kind("model"))
    assert all(tensor.data_ptr() % 64 == 0 for tensor in weights.values())
    state = torch.load(tmp_path / "out" / "optim.pt", mmap=mmap)["state"]
    for kind in ("exp_avg", "exp_avg_sq"):
        assert_same_bits({name: each[kind] for name, each in state.items()}, source.of_kind(kind))
    assert {each["step"].item() for each in state.values()} == {8}


def test_a_sidecar_that_is_edited_or_of_another_save_is_refused(tmp_path):
    write_unsharded(InMemory(OLMO2), folder := tmp_path / "out")
    edit(folder / "train.pt", lambda state: state.update(global_step=8))
    with pytest.raises(DamagedCheckpointError, match="not of the same save"):
        open_foreign(folder)
    document = json.loads((folder / "olmo_resume.json").read_text())
    document["content"]["description"]["progress"]["step"] = 8
    (folder / "olmo_resume.json").write_text(json.dumps(document))
    with pytest.raises(DamagedCheckpointError, match="checksum"):
        open_foreign(folder)


def test_olmo_is_not_told_to_repeat_what_was_done_once(tmp_path, monkeypatch, caplog):
    once = {"restore_dataloader": False, "fast_forward_batches": 2, "stop_at": 7, "epoch": 1}
    z_loss = {"softmax_auxiliary_loss": True, "auxiliary_loss_multiplier": 1e-5}
    source = InMemory(OLMO2, **once, **z_loss, data={"skip": [[2, 3], [20, 21]]})
    monkeypatch.setattr(tool, "open_any", lambda location: source)
    tool.export("memory", tmp_path / "out", "olmo")
    config = load_config(tmp_path / "out" / "config.yaml")
    assert [getattr(config, key) for key in once] == [True, None, None, None]
    for warning in ("1e-4, not 1e-05", "batches [(20, 21)]", "ends in -unsharded"):
        assert warning in caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_one_tensor_is_held_at_a_time(source, tmp_path, monkeypatch, kind):
    storages, most = [], []

    def read_rows(name, start, stop):
        most.append(sum(storage() is not None for storage in storages))
        rows = source.tensors[name][start:stop].clone()
        storages.append(weakref.ref(rows.untyped_storage()))
        return rows

    monkeypatch.setattr(source, "read_rows", read_rows)
    tool.export("memory", tmp_path / "out", kind)
    assert len(most) >= 19 and max(most) == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_export_leaves_nothing(source, tmp_path, monkeypatch, kind, exists):
    out, real = tmp_path / "out", source.read_rows
    if exists:
        out.mkdir()

    def read_rows(name, start, stop):
        assert not (out / "model.safetensors").exists() and not (out / "model.pt").exists()
        if "blocks.1" in name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(name, start, stop)

    monkeypatch.setattr(source, "read_rows", read_rows)
    with pytest.raises(StorageError, match="No space left"):
        tool.export("memory", out, kind)
    assert list(tmp_path.rglob("*")) == [out] * exists
    monkeypatch.setattr(source, "read_rows", real)
    tool.export("memory", out, kind)
    assert open_foreign(out).specs and not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_overwritten(source, tmp_path, capsys, kind):
    (tmp_path / "mine").write_text("mine")
    for out in (tmp_path, tmp_path / "mine"):
        assert export("memory", out, "--format", kind) == 2
        assert "is not overwritten" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_killed_writers_draft_is_removed_and_a_live_ones_is_not(tmp_path):
    (stale := tmp_path / ".out.0123abcd.draft").mkdir()
    with (
        pytest.raises(UserError, match="not overwritten"),
        drafts.new_folder(tmp_path / "out") as a,
    ):
        assert not stale.exists()
        with drafts.new_folder(tmp_path / "out") as b:
            assert a.exists()
            (b / "file").write_text("b")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "file"]


def test_mistakes_name_the_next_step(golden, tmp_path, capsys):
    olmo2, out = golden / FORMATS["local"], tmp_path / "out"
    for arguments, message in [
        ((tmp_path / "absent", out), "There is no checkpoint"),
        ((olmo2, "s3://bucket/out"), "Name a local folder"),
        ((olmo2, out, "--format=hf"), "with --tokenizer"),  # Its path is relative to the run.
        ((olmo2, out, "--format=hf", "--tokenizer=bytes"), "258 tokens, and the model only 128"),
        ((olmo2, out, "--format=olmo", "--dtype=float16"), "Leave out --dtype"),
        ((golden / "runs" / "gqa_alibi", out, "--format=hf"), "model.alibi is True"),
    ]:
        assert export(*arguments) == 2
        assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_exported_config_has_only_keys_that_olmo_knows(golden, tmp_path):
    write_unsharded(InMemory(OLMO2), tmp_path / "out")
    ours = yaml.safe_load((tmp_path / "out/config.yaml").read_text())
    theirs = yaml.safe_load((golden / FORMATS["unsharded"] / "config.yaml").read_text())
    assert ours.keys() <= theirs.keys()
    for key, section in theirs.items():
        if isinstance(section, dict) and ours.get(key):
            assert ours[key].keys() <= section.keys()


@pytest.mark.parametrize("strategy", ["ddp", "single"])
def test_an_unsharded_strategy_is_exported_as_olmos_script_wants_it(tmp_path, strategy):
    write_unsharded(InMemory(OLMO2, distributed_strategy=strategy), tmp_path / "out")
    config = yaml.safe_load((tmp_path / "out/config.yaml").read_text())
    assert (config["distributed_strategy"], config["ddp"]) == ("ddp", {})
    assert config["model"]["init_device"] == "cuda"


def test_a_forks_own_settings_are_passed_over_at_any_depth(tmp_path):
    evaluators = [{"label": "held", "data": {"paths": ["x.npy"], "mixture": 1}}]
    config = {"model": OLMO2 | {"experts": 8}, "evaluators": evaluators}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    assert read_config(str(tmp_path), notes := [])["evaluators"][0]["label"] == "held"
    assert "'evaluators[].data.mixture', 'model.experts'" in notes[0]
