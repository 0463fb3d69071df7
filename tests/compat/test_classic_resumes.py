"""The real ai2-olmo 0.6.0 goes on from our export. scripts/classic_env.sh installs it."""

import json

import pytest

from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.commands.main import main
from olmo_resume.compat.detect import open_foreign
from tests.compat.support import train_in_classic
from tests.runs import Lab

NO_DROPOUT = {f"{place}_dropout": 0.0 for place in ("attention", "residual", "embedding")}
CLIP_WARMUP = {"grad_clip_warmup_steps": 9, "grad_clip_warmup_factor": 0.5}
CASES = {
    "adamw": ("fsdp", {"model": NO_DROPOUT}),
    "adaptive clipping and block groups": (
        "ddp",
        {
            "model": NO_DROPOUT | {"block_group_size": 2, "include_bias": True},
            "max_grad_norm_ratio": 1.05,
            "scheduler": CLIP_WARMUP,
        },
    ),
    "lionw": (
        "ddp",
        {"model": NO_DROPOUT | {"weight_tying": True}, "optimizer": {"name": "lionw"}},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_olmo_resumes_from_an_export_with_our_losses(tmp_path, case):
    strategy, changes = CASES[case]
    lab = Lab(tmp_path, max_duration=15, data={"drop_last": True}, **changes)
    lab.train("ours")
    export = lab / "step5-unsharded"
    assert main(["export", str(lab / "ours" / "step5"), str(export), "--format=olmo"]) == 0

    scratch = lab / "theirs"
    train_in_classic(export, strategy, scratch, cwd=tmp_path)

    # Ten steps, across the end of an epoch.
    rows = json.loads((scratch / "rows.json").read_text())
    for theirs, ours in zip(rows, lab.rows("ours")[5:], strict=True):
        for key in ("step", "train/CrossEntropyLoss", "train/ZLoss"):
            assert theirs[key] == pytest.approx(ours[key], rel=3e-6), (ours["step"], key)

    # And the way back: what OLMo saved at its end reads as our own last step.
    back, last = open_foreign(scratch), open_checkpoint(lab / "ours")
    assert (back.description.progress.step, back.specs) == (15, last.specs)
    ours, theirs = (source.description.parts["optimizer"] for source in (last, back))
    assert theirs["updates"] == 15
    assert theirs["grad_norm_averages"] == pytest.approx(ours["grad_norm_averages"], rel=1e-3)
    for name in last.specs:
        if name.startswith("model/") and not name.endswith("bias"):
            assert (back.read(name) - last.read(name)).abs().median() < 1e-6, name
