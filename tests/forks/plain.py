"""A run of `model.custom`, trained again by a plain torch loop in one process."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.config import load_config
from olmo_resume.config.imports import import_name
from olmo_resume.model.named_losses import collecting
from tests.runs import LENGTH

# No dropout, and one group of parameters.
SETTINGS = {
    "model": dict.fromkeys(("attention_dropout", "residual_dropout", "embedding_dropout"), 0.0),
    "optimizer": {"decay_norm_and_bias": True, "decay_embeddings": True},
    "global_train_batch_size": 7,
    "max_duration": 5,
}


def adamw(model):
    return [torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), eps=1e-5, weight_decay=0.1)]


def assert_equals_a_plain_loop(lab, name, optimizers=adamw, after_step=None, tolerance=2e-3):
    """The run's losses and last weights. `tolerance` is a share of each weight's move."""
    config = load_config(lab / name / "config.yaml")
    custom = config.model.custom
    model = import_name(custom.name, "")(config, **custom.args or {})
    first, last = (open_checkpoint(str(lab / name / each)) for each in ("step0", "latest"))
    for key, tensor in model.named_parameters():
        tensor.data.copy_(first.read(f"model/{key}").view_as(tensor))
    tokens = np.concatenate([np.fromfile(path, np.uint16) for path in lab.paths])
    instances, made = torch.tensor(tokens.astype(int)).view(-1, LENGTH), optimizers(model)

    for row, indices in zip(lab.rows(name), lab.indices(name).values(), strict=True):
        model.zero_grad()
        logged = {}
        for ids in instances[list(indices)].split(config.device_train_microbatch_size):
            with collecting(lambda _: None) as named:
                output = model(ids)
            returned = getattr(output, "losses", {})
            if (balance := getattr(output, "aux_loss", None)) is not None:
                named.values["AuxLoss"] = balance
                named.weighted = model.config.router_aux_loss_coef * balance
            logits = getattr(output, "logits", output)[:, :-1].flatten(0, 1)
            ce = F.cross_entropy(logits, ids[:, 1:].flatten(), reduction="sum") / ids.numel()
            z = 1e-4 * logits.logsumexp(1).square().sum() / ids.numel()
            share = len(ids) / len(indices)
            ((ce + z + named.weighted + sum(returned.values())) * share).backward()
            for key, value in {"CrossEntropyLoss": ce, **named.values, **returned}.items():
                logged[f"train/{key}"] = logged.get(f"train/{key}", 0) + value.item() * share
        logged["optim/total_grad_norm"] = float(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        for key, value in logged.items():
            assert row[key] == pytest.approx(value, rel=tolerance / 100), (name, row["step"], key)
        assert ("train/Rare" in row) == ("train/Rare" in logged)
        for optimizer in made:
            for group in optimizer.param_groups:
                group["lr"] = row["optim/learning_rate_group0"]
            optimizer.step()
        if after_step:
            after_step(model, row["step"])

    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if key in model.state_dict():
            start, found = (each.read(f"model/{key}").view_as(tensor) for each in (first, last))
            error, moved = ((each - tensor).double().norm().item() for each in (found, start))
            assert error <= tolerance * moved, (name, key, error, moved)
