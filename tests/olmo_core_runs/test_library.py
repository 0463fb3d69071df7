"""Other models, optimizers, schedules and data, against the installed OLMo-core."""

import dataclasses
import json

import pytest
from olmo_core import optim
from olmo_core.train import TrainerConfig
from olmo_core.train.train_module import TransformerTrainModuleConfig

from olmo_resume.compat.olmo_core import schedule, trainer
from olmo_resume.config import config_from_dict, load_config
from olmo_resume.errors import ConfigError
from olmo_resume.optim.schedule import Schedule
from olmo_resume.progress import Progress
from tests.olmo_core_runs import reference
from tests.olmo_core_runs.support import assert_follows, imported, train_each
from tests.ranks import on_ranks


@pytest.mark.slow
def test_runs_of_the_installed_library_are_followed_from_the_middle(tmp_path):
    cases = ["llama", "qwen", "olmo", "with_biases", "documents", "bfloat16"]
    cases += ["pretraining", "midtraining", "long_context", "float8", "sft"]  # OLMo 3's stages.
    on_ranks(2, reference.train, tmp_path, cases)
    assert '"skipped": 1' in (tmp_path / "olmo/metrics.jsonl").read_text().split("\n", 7)[7]
    configs = [imported(tmp_path / case / "step7", tmp_path / f"{case}-on.yaml") for case in cases]
    assert "Changed settings" not in train_each(configs)
    slack = {"bfloat16": 30, "float8": 300}
    for case, config in zip(cases, configs, strict=True):
        assert_follows(tmp_path / case, config, reference.MIDDLE, slack.get(case, 1))
    assert load_config(tmp_path / "float8-on.yaml").float8.exclude == ["*blocks.*.att_proj"]


Stage, Decay = optim.scheduler.ComposableSchedulerStage, optim.scheduler.OverrideDecay
SCHEDULERS = [
    optim.ConstantScheduler(),
    optim.ConstantWithWarmup(warmup_fraction=0.13, warmup_min_lr=1e-4),
    optim.CosWithWarmup(warmup=640, units="tokens"),
    optim.CosWithWarmup(warmup_fraction=0.1, t_max=80, alpha_f=0.3),
    optim.LinearWithWarmup(warmup=0, alpha_f=0),
    optim.WSD(warmup=5, decay_min_lr=1e-4),
    optim.WSD(warmup=60, decay=70, decay_fraction=None),
    optim.WSD(warmup=64, decay=999, decay_fraction=None, decay_min_lr=1e-3, units="tokens"),
    optim.InvSqrtWithWarmup(warmup=10),
    optim.HalfCosWithWarmup(warmup=4, t_max=90),
    optim.CosWithWarmupAndLinearDecay(warmup=3, decay=20, decay_fraction=None),
    optim.scheduler.PowerLR(warmup=5),
    optim.scheduler.ExponentialScheduler(),
    optim.scheduler.WSDS(period_lengths=[40, 60], warmup=3, decay=10),
    optim.SequentialScheduler(
        schedulers=[
            optim.WSD(warmup=2, decay=9, decay_fraction=None, decay_min_lr=1e-3),
            optim.LinearWithWarmup(warmup=0),
        ],
        schedulers_max=[30],
    ),
    optim.scheduler.ComposableScheduler(
        stages=[Stage(10, start_lr=0, end_lr_fraction=1), Stage(90, "cosine", end_lr=1e-4)],
        override_decay=Decay(70, 20, end_lr=0),
    ),
]


@pytest.mark.filterwarnings("ignore:.ComposableScheduler. ignores")
@pytest.mark.parametrize("theirs", SCHEDULERS, ids=lambda each: each.registered_name)
def test_every_schedule_gives_olmo_cores_rates(theirs):
    peak, batch, tokens = 3e-3, 64, 6395
    duration = {"max_duration": {"value": tokens, "unit": "tokens"}}
    ends = trainer.ends(duration, Progress(), batch, None)
    saved = json.loads(json.dumps(theirs.as_config_dict()))
    settings = {"scheduler": schedule.translate(saved, peak, ends), "max_duration": f"{tokens}T"}
    settings |= {"optimizer": {"learning_rate": peak}, "global_train_batch_size": 1}
    config = config_from_dict(settings | {"model": {"max_sequence_length": batch}})
    ours = Schedule.at(config, Progress(), 1000)
    for step in range(1, 101):
        now, end = (step, 100) if theirs.units == "steps" else (step * batch, tokens)
        expected = pytest.approx(theirs.get_lr(peak, now, end), rel=1e-12, abs=0)
        assert ours.learning_rate(step, step * batch) == expected


@pytest.mark.parametrize(
    "settings, said", [({"_CLASS_": "this.s"}, "_CLASS_"), ({"type": "wds"}, "wds")]
)
def test_a_schedule_that_olmo_core_does_not_have_is_refused(settings, said):
    config = config_from_dict({"scheduler": {"name": "olmo_core", "olmo_core": settings}})
    with pytest.raises(ConfigError, match=said):
        Schedule(config, 10).learning_rate(1, 1)


def test_every_scheduler_and_trainer_setting_of_the_library_is_accounted_for():
    assert {each.registered_name for each in SCHEDULERS} == set(
        optim.Scheduler.get_registered_names()
    )

    def names(section):
        return {each.name for each in dataclasses.fields(section)}

    assert names(TrainerConfig) == set(trainer.TRAINER_KEYS)
    assert names(TransformerTrainModuleConfig) == {*trainer.MODULE_KEYS, "ep_config"}
