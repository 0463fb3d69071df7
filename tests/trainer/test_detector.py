"""The detector on made-up curves."""

import json
import math

import numpy as np
import pytest

from olmo_resume.config import SpikesConfig
from olmo_resume.trainer.spikes.detector import Detector

CONFIG = SpikesConfig()


def curve(seed=0, steps=400, noise=0.02):
    """A loss that falls steeply and then slowly, and a norm that rises through warm-up."""
    generator, step = np.random.default_rng(seed), np.arange(1, steps + 1)
    loss = (2.5 + 9 / (1 + step / 15)) * np.exp(noise * generator.standard_normal(steps))
    norm = (0.3 + np.minimum(step / 40, 40 / step)) * np.exp(0.1 * generator.standard_normal(steps))
    return loss, norm


def findings(loss, norm, saved_each_step=False):
    detector, found = Detector(), []
    for step, values in enumerate(zip(loss.tolist(), norm.tolist(), strict=True), 1):
        kinds = detector.observe(CONFIG, step, step, *values)
        found += [(step, kind) for kind in kinds]
        if "sustained" in kinds:
            detector.accept(CONFIG)
        if saved_each_step:
            state, detector = json.loads(json.dumps(detector.state_dict())), Detector()
            detector.load_state_dict(state)
    return found


@pytest.mark.parametrize("noise", [0.0, 0.002, 0.02, 0.1])
def test_it_is_quiet_through_warmup_and_the_fall_of_the_loss(noise):
    assert [seed for seed in range(10) if findings(*curve(seed, noise=noise))] == []


def test_a_blip_recovers_and_a_spike_does_not():
    loss, norm = curve()
    loss[199:202] *= 1.5
    loss[299:] *= 1.5
    expected = [(200, "onset"), (204, "blip"), (300, "onset"), (307, "sustained")]
    assert findings(loss, norm) == findings(loss, norm, saved_each_step=True) == expected


def test_a_jump_of_the_norm_that_leaves_the_loss_alone_is_a_blip():
    loss, norm = curve()
    norm[199:] *= 10
    assert findings(loss, norm) == [(200, "onset"), (207, "blip")]


def test_a_loss_that_collapses_as_the_norm_jumps_is_a_spike():
    loss, norm = curve()
    loss[199:230] /= 3
    norm[199] *= 10
    assert findings(loss, norm)[:2] == [(200, "onset"), (207, "sustained")]


def test_a_slow_divergence_is_caught():
    loss, norm = curve()
    loss[250:] *= 1.01 ** np.arange(150)
    assert any(kind == "sustained" and step < 300 for step, kind in findings(loss, norm))


@pytest.mark.parametrize("step", [2, 200])
def test_a_value_that_is_not_finite_needs_no_patience(step):
    loss, norm = curve()
    norm[step - 1] = math.inf
    assert findings(loss, norm) == [(step, "onset"), (step, "sustained")]
