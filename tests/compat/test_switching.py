"""What a user of OLMo does on switching to this trainer, and on leaving it."""

import re
import shutil

import pytest
import torch

from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.commands.main import main
from olmo_resume.compat.detect import open_foreign
from tests.compat.support import (
    FORMATS,
    GoldenLab,
    assert_same_bits,
    tensors_of,
    writable_copy,
)
from tests.runs import Lab, assert_same_run, exact_rows, saved_bytes


@pytest.fixture
def olmos(golden, tmp_path):
    """A lab whose folder `run` is as OLMo left it at step 15."""
    folder = tmp_path / "run"
    writable_copy(golden / FORMATS["olmo_core"], folder / "step15")
    for step in ("step0-unsharded", "step15-unsharded"):
        writable_copy(golden / FORMATS["unsharded"], folder / step)
    torch.save({"global_step": 0}, folder / "step0-unsharded/train.pt")
    for file in ("train_data/global_indices.npy", "data-indices/rank0.tsv.gz"):
        (folder / file).parent.mkdir()
        (folder / file).write_bytes(b"OLMo's")
    (folder / "latest").symlink_to("step15")
    (folder / "latest-unsharded").symlink_to("step15-unsharded")
    return GoldenLab(tmp_path, golden / "runs" / "olmo2")


def test_switching_inside_olmos_own_save_folder(olmos):
    before = {path: path.read_bytes() for path in (olmos / "run").rglob("*") if path.is_file()}
    keep_one = ["--save_num_checkpoints_to_keep=1", "--save_num_unsharded_checkpoints_to_keep=1"]
    command = ["--save_overwrite=false", "--save_interval=3", *keep_one]
    assert "try_load_latest_save" in olmos.train("run", *command, ranks=1, exit_code=2)
    olmos.resume("run", *command, "--stop_at=20", ranks=2)
    olmos.resume("run", *command, ranks=1)
    olmos.assert_follows("run", 16)
    first, second = olmos.events("run", "resume")
    assert first["checkpoint"].endswith("step15") and not first["exact"]
    assert second["checkpoint"].endswith("step20") and second["exact"]
    assert {path: path.read_bytes() for path in before} == before


def test_switching_does_not_start_a_second_stage_again(olmos):
    # After its first requeue, OLMo saves these as unset, though the user's file still has them.
    left_over = ["--restore_dataloader=false", "--reset_optimizer_state"]
    olmos.resume("run", *left_over, "--stop_at=18", ranks=1)
    olmos.resume("run", *left_over, ranks=1)
    olmos.assert_follows("run", 16)


def test_what_olmo_ignored_goes_on_as_it_was_trained_until_the_user_changes_it(olmos):
    config = olmos / "run" / "step15" / "config.yaml"
    stated = config.read_text().replace("multiplier: 0.0001", "multiplier: 1.0e-05")
    config.write_text(re.sub(r"\n  eps: .*", "\n  eps: 0.5", stated))
    same = f"--load_path={config.parent}", "--auxiliary_loss_multiplier=1e-5", "--optimizer.eps=0.5"
    output = olmos.resume("a", *same, "--stop_at=16", ranks=1)
    assert "auxiliary_loss_multiplier stays 0.0001" in output and "Changed settings" not in output
    assert "This is an exact continuation" in olmos.resume("a", *same, "--stop_at=18", ranks=1)
    olmos.assert_follows("a", 16, 18)

    stage = "--stages=[{at: 18, set: {auxiliary_loss_multiplier: 1e-5}}]"
    for name, change, factor in (("b", "--auxiliary_loss_multiplier=2e-4", 2), ("c", stage, 0.1)):
        olmos.train(name, *same, f"--load_path={olmos / 'a'}", change, "--stop_at=19", ranks=1)
        expected = factor * olmos.expected[18]["z_loss"]
        assert olmos.rows(name)[0]["train/ZLoss"] == pytest.approx(expected, rel=1e-4)


def test_a_step_whose_unsharded_name_is_olmos_own_is_saved_sharded(olmos):
    writable_copy(olmos / "run/step15-unsharded", olmos / "run/step16-unsharded")
    start = f"--load_path={olmos / 'run/step15'}", "--save_interval_unsharded=16"
    olmos.train("run", *start, "--stop_at=17", ranks=1)
    saves = {event["step"]: event["checkpoint"] for event in olmos.events("run", "save")}
    assert saves[16] == str(olmos / "run/step16")


def test_olmos_files_are_known_by_their_paths_alone(olmos):
    paths = [olmos / folder / "part.npy" for folder in "ab"]
    for number, path in enumerate(paths):
        path.parent.mkdir()
        shutil.copyfile(olmos.run / f"data/part-{number}.npy", path)
    start = f"--load_path={olmos / 'run/step15'}", "--dry_run"
    assert "OTHER NAMES" not in olmos.train("new", *start, ranks=1)
    output = olmos.train("new", *start, f"--data.paths=[{paths[0]},{paths[1]}]", ranks=1)
    assert "2 DATA FILE(S) HAVE OTHER NAMES" in output and "part-0.npy is now a/part.npy" in output
    paths[1].write_bytes(paths[0].read_bytes())
    other = *start, f"--data.paths=[{paths[0]},{paths[1]}]"
    assert "holds other tokens" in olmos.train("new", *other, ranks=1, exit_code=2)
    assert "has changed" in olmos.train("new", *other, "--data.on_change=continue", ranks=1)

    config = olmos / "run/step15/config.yaml"
    config.write_text(
        re.sub(r"data/part-(\d)", lambda m: f"/old/{'ab'[int(m[1])]}/part", config.read_text())
    )
    swapped = f"--data.paths=[{paths[1]},{paths[0]}]"
    assert "another order" in olmos.train("new", *start, swapped, ranks=1, exit_code=2)


def test_damage_that_one_rank_meets_ends_them_all(olmos, golden):
    file = writable_copy(golden / FORMATS["torch_legacy"], olmos / "merged") / "rank1.pt"
    file.write_bytes(file.with_name("rank0.pt").read_bytes())
    output = olmos.train("new", f"--load_path={file.parent}", exit_code=2)
    assert "rank1.pt: it lacks the shard" in output


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    """A lab whose run `run` has ten steps, with dropout and adaptive clipping."""
    model = {"vocab_size": 258, "embedding_size": 258}
    folder = tmp_path_factory.mktemp("ours")
    lab = Lab(folder, model=model, max_duration=10, max_grad_norm_ratio=1.05)
    lab.train("run", ranks=1)
    return lab


def test_an_olmo_export_resumes_exactly(ours):
    assert (
        main(["export", str(ours / "run/step5"), str(ours / "5-unsharded"), "--format=olmo"]) == 0
    )
    assert "exact continuation." in ours.train("again", f"--load_path={ours / '5-unsharded'}")
    assert exact_rows(ours / "again") == exact_rows(ours / "run")[5:]
    assert saved_bytes(ours / "again") == saved_bytes(ours / "run")


def test_a_hugging_face_export_as_load_path(ours):
    assert main(["export", str(ours / "run"), str(ours / "hf"), "--format=hf"]) == 0
    trained = tensors_of(open_checkpoint(ours / "run"))
    start = [f"--load_path={ours / 'hf'}", "--try_load_latest_save", "--max_duration=4"]
    ours.train("tuned", *start, "--stop_at=2")
    ours.train("tuned", *start, ranks=1)
    expected = {n: t if n.startswith("model/") else torch.zeros_like(t) for n, t in trained.items()}
    assert_same_bits(tensors_of(open_checkpoint(ours / "tuned/step0")), expected)
    assert [row["optim/updates"] for row in ours.rows("tuned")] == [1, 2, 3, 4]
    assert [event["step"] for event in ours.events("tuned", "resume")] == [0, 2]
    output = ours.train("other", *start, "--model.n_heads=4", ranks=1, exit_code=2)
    assert "model.n_heads was 2 and is now 4" in output


def test_weights_in_bfloat16_or_alone_as_load_path(ours):
    assert main(["export", str(ours / "run"), str(ours / "bare"), "--dtype=bfloat16"]) == 0
    (ours / "bare" / "config.yaml").unlink()
    ours.train("from_bare", f"--load_path={ours / 'bare'}", "--stop_at=1", ranks=1)
    loaded = open_checkpoint(ours / "from_bare/step0")
    for name, tensor in tensors_of(open_foreign(ours / "bare")).items():
        assert loaded.read(name).equal(tensor.float())


def test_a_users_7b_config_shrunk_trains_and_resumes_exactly(shared, tmp_path):
    lab = Lab(tmp_path)
    lab.config = shared / "olmo" / "user-7B.yaml"
    model = {"d_model": 32, "n_heads": 2, "n_layers": 2, "mlp_hidden_size": 64}
    model |= {"max_sequence_length": 16, "vocab_size": 101, "embedding_size": 128}
    model |= {"eos_token_id": 99, "pad_token_id": 100, "flash_attention": False}
    generator = torch.Generator().manual_seed(0)
    torch.randint(99, (16 * 16 * 8,), generator=generator).int().numpy().tofile(lab / "tokens.npy")
    shrunk = [f"--model.{key}={value}" for key, value in model.items()]
    shrunk += ["--global_train_batch_size=16", "--fused_loss=false", "--wandb=null"]
    shrunk += [f"--data.paths=[{lab / 'tokens.npy'}]"]
    lab.train("straight", *shrunk)
    lab.train("stopped", *shrunk, "--stop_at=3")
    lab.train("stopped", *shrunk, f"--load_path={lab / 'stopped/step3'}", ranks=1)
    assert len(lab.rows("straight")) == 8
    assert_same_run(lab / "straight", lab / "stopped")
