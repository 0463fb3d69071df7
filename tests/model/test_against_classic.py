"""Random mixes of options against the real ai2-olmo, in its own environment."""

import os
import random
import subprocess
from pathlib import Path

import pytest
import torch

from olmo_resume.model.sizes import flops_per_token
from tests.conftest import ROOT, unavailable
from tests.model.build import (
    SMALL,
    assert_near,
    random_options,
    tiny_batch,
    tiny_config,
    tiny_model,
    train_once,
)

CLASSIC_STEP = """
import sys, torch, torch.nn.functional as F
from olmo.config import ModelConfig
from olmo.model import OLMo

results = []
for options, weights, ids, labels, masks in torch.load(sys.argv[1]):
    model = OLMo(ModelConfig(**options, init_device="cpu"))
    model.load_state_dict(weights)
    logits = model(ids, **masks).logits
    ce = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none").sum(1)
    z = (logits.logsumexp(2).square() * (labels != -100)).sum(1)
    objective = (ce + 1e-2 * z).sum() / 48
    objective.backward()
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    found.update(objective=objective.detach(), ce=ce.detach(), z=z.detach())
    results.append((found, model.num_fwd_flops + model.num_bck_flops))
torch.save(results, sys.argv[1])
"""


@pytest.mark.slow
def test_losses_and_gradients_equal_classic_olmos_for_200_mixes_of_options(tmp_path):
    python = Path(os.environ.get("OLMO_CLASSIC_PYTHON", ROOT / ".venv-classic/bin/python"))
    if not python.exists():
        unavailable(f"ai2-olmo is not at {python}; run scripts/classic_env.sh")
    cases, ours = [], []
    for seed in range(200):
        options = random_options(random.Random(seed))
        config = tiny_config(**options)
        model, (ids, labels) = tiny_model(config), tiny_batch(config)
        masks = {"attention_mask": (ids % 5 > 0) | (torch.arange(16) == 0)} if seed % 2 else {}
        cases.append((SMALL | options, model.state_dict(), ids, labels, masks))
        ours.append((train_once(model, ids, labels, **masks), flops_per_token(config)))
    exchange = tmp_path / "cases.pt"
    torch.save(cases, exchange)
    subprocess.run([python, "-c", CLASSIC_STEP, exchange], check=True, cwd=tmp_path, timeout=1800)
    for (found, flops), (expected, their_flops) in zip(ours, torch.load(exchange), strict=True):
        assert_near(found, expected, 1e-4)
        assert flops == their_flops
