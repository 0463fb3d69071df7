"""The model against numbers from ai2-olmo 0.6.0."""

import json

import numpy as np
import pytest
import torch

from olmo_resume.config import load_config
from olmo_resume.model.loss import IGNORED, LossSettings
from olmo_resume.model.sizes import parameter_count, parameter_shapes
from olmo_resume.model.transformer import Transformer
from tests.golden import HERE, IN_SHARED


def instances(paths, dtype, length):
    files = [np.fromfile(path, dtype) for path in paths]
    whole = [tokens[: len(tokens) // length * length].reshape(-1, length) for tokens in files]
    return torch.from_numpy(np.concatenate(whole).astype(np.int64))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("run", "step"), HERE)
def test_the_step_after_a_golden_checkpoint(golden, monkeypatch, run, step, fused):
    monkeypatch.chdir(golden / "runs" / run)
    assert_next_step_is_olmos(step, fused)


def test_the_step_after_each_checkpoint_that_is_too_large_to_commit(shared, monkeypatch):
    for run, step in IN_SHARED:
        monkeypatch.chdir(shared / "olmo/golden/runs" / run)
        assert_next_step_is_olmos(step, fused=False)
        assert_next_step_is_olmos(step, fused=True)


def assert_next_step_is_olmos(step, fused):
    config = load_config("config.yaml")
    with open("metrics.jsonl") as rows:
        row = json.loads(rows.readlines()[step])
    data, length = config.data, config.model.max_sequence_length
    ids = instances(data.paths, data.memmap_dtype, length)[row["indices"]]
    mask = ids != config.model.pad_token_id if data.generate_attention_mask else None
    labels = ids.clone() if mask is None else ids.masked_fill(~mask, IGNORED)
    if data.label_mask_paths:
        labels[instances(data.label_mask_paths, bool, length)[row["indices"]] == 0] = IGNORED
    labels[[index in row["masked_indices"] for index in row["indices"]]] = IGNORED
    labels[:, 0] = IGNORED
    model = Transformer(config.model)
    model.load_state_dict(torch.load(f"step{step}-unsharded/model.pt", weights_only=True))

    settings = LossSettings(1 / ids.numel(), 1e-4 * config.softmax_auxiliary_loss, fused)
    losses = model(ids, attention_mask=mask, labels=labels.roll(-1, 1), loss=settings)
    losses.objective.backward()

    assert losses.ce.sum().item() / ids.numel() == pytest.approx(row["ce_loss"], rel=1e-6)
    if row["z_loss"] is not None:
        assert 1e-4 * losses.z.sum().item() / ids.numel() == pytest.approx(row["z_loss"], rel=1e-6)
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    assert norm.item() == pytest.approx(row["total_grad_norm"], rel=1e-5)


def test_published_configs_have_the_parameters_that_olmo_gives_them(shared):
    folder = shared / "olmo/configs"
    expected = json.loads((folder / "expected.json").read_text())
    for name in ("OLMo2-7B-stage1.yaml", "OLMo-7B.yaml", "OLMo-20M.yaml"):
        config = load_config(folder / name).model
        with torch.device("meta"):
            model = Transformer(config)
        shapes = [(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()]
        assert shapes == list(parameter_shapes(config).items())
        assert parameter_count(config) == expected[name]["parameters"]
