"""`loss_denominator: targets`, against plain autograd."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.config import load_config
from olmo_resume.model.transformer import Transformer
from tests.runs import LENGTH, Lab, assert_same_run


def test_each_group_is_a_mean_over_its_own_targets_on_any_ranks(tmp_path):
    model = dict.fromkeys(["attention_dropout", "residual_dropout", "embedding_dropout"], 0)
    settings = {"loss_denominator": "targets", "loss_groups": 2, "softmax_auxiliary_loss": False}
    lab = Lab(tmp_path, instances=[16], model=model, max_duration=1, **settings)
    generator = np.random.default_rng(0)
    mask = generator.random((16, LENGTH)) < generator.random((16, 1))
    mask.tofile(lab / "mask.npy")
    flags = f"--data.label_mask_paths=[{lab / 'mask.npy'}]", "--device_train_microbatch_size=3"
    lab.train("one", *flags, ranks=1)
    lab.train("two", *flags, ranks=2)
    assert_same_run(lab / "one", lab / "two")

    plain, first = (
        Transformer(load_config(lab.config).model),
        open_checkpoint(f"{lab / 'one'}/step0"),
    )
    plain.load_state_dict({name: first.read(f"model/{name}") for name in plain.state_dict()})
    chosen = lab.indices("one")[1]
    ids = torch.from_numpy(np.fromfile(lab.paths[0], np.uint16).reshape(16, -1)[chosen]).long()
    logits, labels = plain(ids)[:, :-1].mT, ids.where(torch.from_numpy(mask[chosen]), -100)[:, 1:]
    loss = sum(F.cross_entropy(logits[group::2], labels[group::2]) for group in (0, 1)) / 2
    loss.backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in plain.parameters()]).norm()
    (row,) = lab.rows("one")
    assert row["train/CrossEntropyLoss"] == pytest.approx(loss.item(), rel=1e-6)
    assert row["optim/total_grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
