import json
import re

import pytest

from olmo_resume.config import config_from_dict
from olmo_resume.errors import ConfigError
from olmo_resume.optim.schedule import Schedule, last_step, spans
from olmo_resume.optim.stage_schedules import check_schedules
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


def wsd(duration=100, stages=(), **scheduler):
    return config_from_dict(
        {
            "scheduler": {"name": "wsd", "t_warmup": 10, "t_decay": 20, "alpha_f": 0} | scheduler,
            "optimizer": {"learning_rate": 1.0},
            "max_duration": duration,
            "global_train_batch_size": 2,
            "model": {"max_sequence_length": 5},
            "stages": list(stages),
        }
    )


def rates_of(config):
    """Each step's rate, as the trainer works it out."""
    rates = []
    for span in spans(config, Progress(), None):
        now = span.start
        for _ in range(span.steps):
            schedule = Schedule.at(span.config, now, None)
            now = now.after_step(span.config.global_train_batch_size, 5)
            rates.append(schedule.learning_rate(now.step, now.tokens))
    return rates


@pytest.mark.parametrize("floor", [0, 0.1])
@pytest.mark.parametrize(
    ("decay", "share"), [("linear", 0.75), ("cosine", 0.8536), ("1-sqrt", 0.5)]
)
def test_wsd_holds_the_peak_decays_and_then_stays_at_its_floor(decay, share, floor):
    rates = rates_of(wsd(110, t_max=100, decay=decay, alpha_f=floor))
    assert rates[8] < 1 and set(rates[9:80]) == {1} and rates[80] < 1
    assert rates[84] == pytest.approx(floor + (1 - floor) * share, abs=1e-4)
    assert rates[98] > floor and set(rates[99:]) == {floor}


@pytest.mark.parametrize("duration", [100, "3700T", "3690T"])
@pytest.mark.parametrize(("units", "warmup", "decay"), [("steps", 20, 30), ("tokens", 500, 1200)])
def test_wsd_keeps_its_lengths_when_a_stage_raises_the_batch_size(duration, units, warmup, decay):
    stages = [{"at": 10, "set": {"global_train_batch_size": 8}}]
    rates = rates_of(wsd(duration, stages, units=units, t_warmup=warmup, t_decay=decay))
    assert len(rates) == 100 and rates.index(1) == 19
    assert rates[68] == 1 > rates[70] and rates[-2] > rates[-1] == 0


@pytest.mark.parametrize(
    ("duration", "scheduler"), [("1200T", {}), (100, {"units": "tokens", "t_decay": 600})]
)
def test_a_batch_size_that_rises_within_a_decay_acts_as_an_override_does(duration, scheduler):
    config = wsd(duration, [{"at": 90, "set": {"global_train_batch_size": 4}}], **scheduler)
    rates = rates_of(config)
    assert rates[:90] == rates_of(wsd(duration, **scheduler))[:90]
    assert rates[-2] > rates[-1] == 0
    with pytest.raises(ConfigError, match=r"would jump .* after step 90, .* to stages\[0\]"):
        check_schedules(config, Progress(), None)


@pytest.mark.parametrize("scheduler", [{}, {"name": "linear_with_warmup", "alpha_f": 0.2}])
def test_a_stage_that_only_extends_the_run_is_refused_and_each_way_on_works(scheduler):
    def extended(more):
        stage = {"at": 100, "set": {"max_duration": 400} | more}
        return wsd(100, [stage], **{"name": "cosine_with_warmup", "alpha_f": 0.1} | scheduler)

    with pytest.raises(ConfigError, match="end moves from 100 to 400 steps") as refusal:
        check_schedules(extended({}), Progress(), None)
    rises = []
    for key, value in re.findall(r"`(\S+): (\S+)`", str(refusal.value)):
        config = extended({key: json.loads(value)})
        assert check_schedules(config, Progress(), None) == []
        rises.append(rates_of(config)[100] / rates_of(config)[99])
    assert rises[:2] == pytest.approx([1, 1], rel=0.01) and rises[2] > 4


def test_a_cooldown_does_not_begin_by_raising_the_rate():
    def cooled(more):
        cooldown = {"scheduler.name": "wsd", "scheduler.t_decay": 10, "max_duration": 60}
        return wsd(100, [{"at": 50, "set": cooldown | more}], name="linear_with_warmup")

    with pytest.raises(ConfigError, match="the cooldown begins at the peak") as refusal:
        check_schedules(cooled({}), Progress(), None)
    (key, rate), _ = re.findall(r"`(\S+): (\S+)`", str(refusal.value))
    config = cooled({key: float(rate)})
    assert check_schedules(config, Progress(), None) == []
    assert rates_of(config)[50] == pytest.approx(0.9 * rates_of(config)[49], rel=1e-4)


def test_a_decay_does_not_begin_only_to_return_to_the_peak():
    stages = [{"at": 50, "set": {"global_train_batch_size": 8}}]
    config = wsd(100, stages, units="tokens", t_decay=800)
    assert set(rates_of(config)[:80]) == {1} and not check_schedules(config, Progress(), None)


def test_wsd_with_no_warmup_starts_at_the_full_rate():
    assert rates_of(wsd(t_warmup=0))[0] == 1


def test_a_decay_longer_than_what_follows_the_warmup_is_refused():
    Schedule.at(wsd(t_decay=90), Progress(), None).check_decay(Progress())
    with pytest.raises(ConfigError, match=r"scheduler\.t_decay is 91 steps, but only 90"):
        Schedule.at(wsd(t_decay=91), Progress(), None).check_decay(Progress())


def test_lengths_in_tokens_may_be_written_with_an_exponent():
    assert wsd(units="tokens", t_decay=5e10).scheduler.t_decay == 50_000_000_000
