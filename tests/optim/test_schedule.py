import json

import pytest

from olmo_resume.config import config_from_dict
from olmo_resume.optim.schedule import Schedule, last_step
from olmo_resume.progress import Progress


def config_of(case, **changes):
    return config_from_dict(
        {
            "scheduler": case["scheduler"] | changes,
            "optimizer": {"learning_rate": case["learning_rate"]},
            "max_duration": case["max_duration"],
            "global_train_batch_size": case["global_train_batch_size"],
            "model": {"max_sequence_length": case["max_sequence_length"]},
        }
    )


@pytest.fixture
def cases(golden):
    return json.loads((golden / "schedules.json").read_text())["cases"]


def test_rates_and_clip_thresholds_equal_olmos(cases):
    for case in cases:
        config, reset = config_of(case), case["optimizer_reset_step"]
        batch = case["global_train_batch_size"] * case["max_sequence_length"]
        since = reset and (reset, reset * batch)
        schedule = Schedule(config, last_step(config, Progress(), None), since)
        for point in case["points"]:
            step = point["step"]
            rate = schedule.learning_rate(step, step * batch)
            assert rate == pytest.approx(point["lr"], rel=1e-12, abs=0), (case["name"], step)
            if step:  # A threshold that is set after one step is used by the next.
                factor = schedule.clip_factor(step + 1, (step + 1) * batch)
                assert case["max_grad_norm"] * factor == point["max_grad_norm"], case["name"]


def test_warmup_after_a_reset_is_the_same_in_tokens_as_in_steps(cases):
    case = next(case for case in cases if case["optimizer_reset_step"])
    batch, reset = 8 * 32, case["optimizer_reset_step"]
    config = config_of(case, units="tokens", t_warmup=case["scheduler"]["t_warmup"] * batch)
    schedule = Schedule(config, 1000, (reset, reset * batch))
    for point in case["points"]:
        rate = schedule.learning_rate(point["step"], point["step"] * batch)
        assert rate == pytest.approx(point["lr"], rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("duration", "progress", "expected"),
    [
        (30, Progress(step=7), 30),
        ("1000T", Progress(), 8),
        ("1000T", Progress(step=2, tokens=512), 6),  # The batch was twice as large until now.
        ("1000T", Progress(step=8, tokens=1024), 8),
        ("2ep", Progress(), 20),
        ("2ep", Progress(step=5, position=64, fast_forwarded=3), 17),
        ("2ep", Progress(step=20, epoch=1, position=80), 20),
        ("2ep", Progress(step=20, epoch=2), 20),
    ],
)
def test_last_step(duration, progress, expected):
    settings = {"max_duration": duration, "global_train_batch_size": 8}
    config = config_from_dict(settings | {"model": {"max_sequence_length": 16}})
    assert last_step(config, progress, 83) == expected


def test_skipping_data_does_not_bend_a_schedule_in_epochs():
    settings = {"max_duration": "2ep", "global_train_batch_size": 8, "scheduler": {"t_warmup": 1}}
    config = config_from_dict(settings)
    plain = Schedule.at(config, Progress(step=5, position=40), 80)
    skipped = Schedule.at(config, Progress(step=5, position=64, fast_forwarded=3), 80)
    assert skipped.learning_rate(6, 0) == plain.learning_rate(6, 0)


def test_a_schedule_in_epochs_keeps_olmos_length_where_data_was_passed_over_uncounted():
    config = config_from_dict({"max_duration": "2ep", "global_train_batch_size": 8})
    tokens = 120 * 8 * config.model.max_sequence_length
    assert Schedule.at(config, Progress(120, 1, 400, tokens), 800).max_steps == 200
