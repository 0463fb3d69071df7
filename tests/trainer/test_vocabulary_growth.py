"""A larger vocabulary at a resume, or from loaded weights."""

import json
import math
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import torch

from olmo_resume.commands.export.writing import open_any
from olmo_resume.commands.main import main as command
from olmo_resume.train import main as train
from tests.runs import LENGTH, Lab, assert_same_run, saved_bytes
from tests.trainer import faults

# So many new rows that the last of three ranks has no old one.
TOKENS, ROWS, NEW_TOKENS, NEW_ROWS = 101, 104, 170, 176
GROWN = f"--model.vocab_size={NEW_TOKENS}", f"--model.embedding_size={NEW_ROWS}"
NEW_FILE = "--data.paths=[part-0.npy,part-1.npy,new.npy]", "--data.on_change=continue"
TABLE = "transformer.wte.weight"
EMA = {"name": "olmo_resume.EMA", "args": {"decay": 0.8}}


def assert_grown(old, new, tokens=TOKENS):
    """The old rows have their bits, and the new ones differ, but lie near the tokens' mean."""
    assert len(new) > len(old) and new[: len(old)].equal(old)
    added, mean = new[len(old) :], old[:tokens].mean(0)
    assert ((added - mean).abs() <= 0.05 * old[:tokens].std(0)).all()
    assert len(added.unique(dim=0)) == len(added)


def each_in_turn(starts, argv):
    """Several starts in one job. Each is its folder and its flags."""
    for folder, *flags in starts:
        print(f"== {folder}", flush=True)
        print(f"exit code {train([*argv, f'--save_folder={folder}', *flags])}", flush=True)
    return 0


def outputs_of(lab, *starts, ranks=1):
    output = lab.train("unused", work=partial(each_in_turn, starts), ranks=ranks, folder=lab.folder)
    return dict(each.split("\n", 1) for each in output.split("== ")[1:])


def with_a_bad_batch(killed_after, argv):
    faults.poison(6, math.nan)
    return faults.killed_after(killed_after, argv)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Three steps of a model with a head and its bias, under AdamW, Muon and Adafactor."""
    groups = [
        {"params": "*_proj.weight", "optimizer": "muon"},
        {"params": "transformer.ff_out.*", "optimizer": "adamw"},
    ]
    lab = Lab(
        tmp_path_factory.mktemp("growth"),
        model={"embedding_size": ROWS, "include_bias": True, "n_layers": 1},
        optimizer={"custom": {"name": "torch.optim.Adafactor"}, "groups": groups},
        callbacks=[EMA],
        spikes={"action": "rollback", "rollback_steps": 5},
        max_duration=8,
    )
    ids = np.random.default_rng(0).integers(0, NEW_TOKENS, 64 * LENGTH)
    ids.astype(np.uint16).tofile(lab / "new.npy")
    lab.train("base", "--stop_at=3", ranks=1)
    return lab


def test_old_rows_and_their_state_stay_and_new_rows_are_the_same_on_any_ranks(lab):
    start = "--load_path=base", *GROWN, "--stop_after=0"
    replicas = "--fsdp={sharding_strategy: HYBRID_SHARD, hybrid_sharding_num_model_replicas: 2}"
    output = lab.train("three", *start, ranks=3, folder=lab.folder)
    assert f"The vocabulary grows: {TABLE} from {ROWS} to {NEW_ROWS} rows" in output
    assert "the weights and optimizer are as they were saved" in output
    assert "as they were saved" in lab.train("replicas", *start, replicas, folder=lab.folder)
    assert saved_bytes(lab / "three") == saved_bytes(lab / "replicas")

    old, new = (open_any(str(lab / name)) for name in ("base", "three"))
    assert new.description.progress == old.description.progress
    kinds = set()
    for name in old.specs:
        before, after = old.read(name), new.read(name)
        if before.shape[:1] != (ROWS,):
            assert after.equal(before), name
            continue
        kinds.add(kind := name.split("/")[-2])
        assert len(after) == NEW_ROWS and after[:ROWS].equal(before), name
        if kind == "model":
            assert_grown(before, after)
        else:
            start = before[:TOKENS].mean(0) * (kind in ("average", "row_var"))
            torch.testing.assert_close(after[ROWS:], start.expand_as(after[ROWS:]))
    assert kinds == {"model", "exp_avg", "exp_avg_sq", "row_var", "average"}


def test_a_kill_and_a_rollback_across_the_growth_change_no_bit(lab, capsys, monkeypatch):
    def job(name, *flags, killed_after=None, ranks=1):
        work, code = partial(with_a_bad_batch, killed_after), -signal.SIGKILL if killed_after else 0
        return lab.resume(name, *flags, work=work, exit_code=code, ranks=ranks, folder=lab.folder)

    for name in ("straight", "stopped"):
        shutil.copytree(lab / "base", lab / name, symlinks=True)
    job("straight", *GROWN, *NEW_FILE)
    assert [each["to_step"] for each in lab.events("straight", "rollback")] == [3]
    job("stopped", *GROWN, *NEW_FILE, killed_after=4, ranks=2)
    assert "The vocabulary grows" in job("stopped", *GROWN, *NEW_FILE)
    assert_same_run(lab / "straight", lab / "stopped")
    monkeypatch.chdir(lab.folder)
    assert command(["replay", "stopped", "--step=4"]) == 0, capsys.readouterr()


def test_the_self_check_still_covers_the_old_rows(lab):
    flags = f"--load_path={lab / 'base'}", *GROWN
    output = lab.train("damaged", *flags, work=faults.weight_bit_flipped, ranks=1, exit_code=3)
    assert "weights; its digest is" in output


def test_what_cannot_grow_is_refused_and_padding_needs_no_growth(lab):
    square = "--optimizer.custom.name=tests.optim.forks.Rotating"
    from_square = square, "--load_path=square", *GROWN, "--stop_at=2"
    said = outputs_of(
        lab,
        ("shrunk", "--load_path=base", f"--model.embedding_size={TOKENS}"),
        ("padding", "--load_path=base", f"--model.vocab_size={ROWS}", "--stop_at=4"),
        ("square", square, "--stop_at=1"),
        ("refused", *from_square),
        ("advised", *from_square, "--reset_optimizer_state"),
    )
    assert f"Set model.embedding_size to {ROWS} or more.\nexit code 2" in said["shrunk"]
    assert "This is an exact continuation" in said["padding"]
    assert "cannot grow with the vocabulary. Pass --reset_optimizer_state" in said["refused"]
    assert "The vocabulary grows" in said["advised"] and "exit code 0" in said["advised"]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Starts from a published model and from a tied one of ours, in each format and as forks."""
    pytest.importorskip("transformers")
    from tests.compat.published import published

    lab = Lab(
        tmp_path_factory.mktemp("weights"),
        model={"weight_tying": True, "n_layers": 1},
        tokenizer={"identifier": "gpt2"},
        max_duration=2,
    )
    # Its tables are large enough that their values are deferred.
    published("phi", vocab_size=2100, num_hidden_layers=1).save_pretrained(lab / "phi")
    own = "--model.custom.name=tests.forks.models.Own"
    outputs_of(lab, ("tied", "--stop_at=1"), ("own", own, "--stop_at=1"))
    for format in ("olmo", "safetensors"):
        assert command(["export", str(lab / "tied"), str(lab / format), f"--format={format}"]) == 0
    phi = {"name": "olmo_resume.from_transformers", "args": {"name": "phi", "pretrained": True}}
    phi = f"--model.custom={json.dumps(phi)}", "--model.embedding_size=null"
    experts = "--model.custom.name=examples.new_block.build_model", "--reset_optimizer_state"
    grown = *GROWN, "--stop_after=0", "--spikes.action=rollback"  # So that each saves at once.
    lab.said = outputs_of(
        lab,
        ("from olmo", "--load_path=olmo", *grown),
        ("from safetensors", "--load_path=safetensors", *grown),
        ("from own", "--load_path=own", own, *grown),
        ("fork", "--load_path=tied", *experts, *grown),
        ("from phi", *phi, "--model.vocab_size=2105", *grown[2:]),
        ("again", *phi, "--model.vocab_size=2110", "--load_path=from phi", *grown[2:]),
    )
    return lab


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "origin", "table"),
    [
        ("from olmo", "tied", TABLE),
        ("from safetensors", "tied", TABLE),
        ("fork", "tied", TABLE),
        ("from own", "own", "embedding.weight"),
    ],
)
def test_loaded_weights_grow(tuned, run, origin, table):
    assert "exit code 0" in tuned.said[run], tuned.said[run]
    assert_grown(*(open_any(str(tuned / name)).read(f"model/{table}") for name in (origin, run)))


@pytest.mark.slow
def test_a_pretrained_model_of_transformers_grows_as_it_is_built_and_at_a_resume(tuned):
    from safetensors.torch import load_file

    weights = load_file(tuned / "phi/model.safetensors")
    first, second = (open_any(str(tuned / name)) for name in ("from phi", "again"))
    for name in ("model.embed_tokens.weight", "lm_head.weight", "lm_head.bias"):
        assert_grown(weights[name], first.read(f"model/{name}"), tokens=2100)
        assert_grown(first.read(f"model/{name}"), second.read(f"model/{name}"), tokens=2105)
