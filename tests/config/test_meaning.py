"""Settings that make training or a score meaningless are refused, and doubtful ones named."""

import pytest

from olmo_resume.config import load_config, stage_configs
from olmo_resume.config.meaning import doubtful
from olmo_resume.config.validate import check_trainable
from olmo_resume.errors import ConfigError
from tests.conftest import ROOT

INVERSE = "--scheduler.name=inverse_sqrt_with_warmup"
TO_ZERO = "--scheduler.alpha_f=0"


def tiny(*overrides):
    return load_config(
        ROOT / "configs/tiny.yaml", ["--data.paths=[a]", "--evaluators=[]", *overrides]
    )


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ([INVERSE, "--scheduler.t_warmup=0"], "scheduler.t_warmup"),
        ([INVERSE, "--stages=[{at: 30, set: {scheduler.t_warmup: 0}}]"], "scheduler.t_warmup"),
        ([TO_ZERO, "--scheduler.units=tokens", "--scheduler.t_max=60"], "scheduler.t_max"),
        (["--model.init_std=0"], "model.init_std"),
        (["--model.vocab_size=1"], "model.vocab_size"),
        (
            [
                "--evaluators=[{label: a, data: {paths: [x]}}, "
                "{label: b, data: {datasets: {a: [y]}}}]"
            ],
            "evaluators.0 and evaluators.1",
        ),
    ],
)
def test_what_nobody_can_want_is_refused(overrides, key):
    with pytest.raises(ConfigError, match=f"^{key}"):
        check_trainable(tiny(*overrides))


def test_masks_that_a_custom_dataset_would_not_read_are_refused():
    custom = "--data.paths=null", "--data.custom_dataset.name=a.B", "--data.label_mask_paths=[m]"
    with pytest.raises(ConfigError, match=r"label_mask_paths .* Set it to null"):
        check_trainable(tiny(*custom))
    check_trainable(tiny(*custom, "--data.label_mask_paths=null"))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["--data.generate_attention_mask", "--model.pad_token_id=256"], "no EOS is a target"),
        (["--data.generate_attention_mask", "--model.pad_token_id=999"], "masks nothing"),
        (["--optimizer.learning_rate=0"], "no weight will change"),
        (["--optimizer.weight_decay=1e4"], "erases the weights"),
        (["--optimizer.eps=0"], "optimizer.eps"),
        (["--max_grad_norm_ratio=2"], "max_grad_norm has no effect"),
        (["--early_stopping_factor=0.5"], "healthy run"),
        (["--scheduler.units=tokens"], "less than one step"),
        (["--scheduler.t_warmup=2000000000"], "Check scheduler.units"),
        (["--scheduler.alpha_f=10"], "rises"),
        (["--scheduler.t_max=1"], "within scheduler.t_warmup"),
        ([TO_ZERO, "--scheduler.t_max=40"], "rate is 0 from scheduler.t_max"),
    ],
)
def test_what_is_mostly_a_mistake_gets_one_warning(overrides, words):
    check_trainable(config := tiny(*overrides))
    (warning,) = doubtful([config])
    assert words in warning


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_configs_get_none(path):
    config = load_config(path, unneeded=("save_folder", "load_path"), unmatched_globs=[])
    assert doubtful(stage_configs(config)) == []
