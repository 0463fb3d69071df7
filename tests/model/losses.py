"""Our loss and torch's, on the same inputs."""

import torch
import torch.nn.functional as F

from olmo_resume.model.loss import IGNORED, project


def head_inputs(device="cpu", tokens=301, vocabulary=211, spread=1.0):
    torch.manual_seed(0)
    hidden, weight = torch.randn(3, tokens, 24), spread * torch.randn(vocabulary, 24)
    labels = torch.randint(vocabulary, (3, tokens))
    labels[0, 5:90] = labels[1] = IGNORED
    floats = (x.to(device).requires_grad_() for x in (hidden, weight, torch.randn(vocabulary)))
    return *floats, labels.to(device)


def results(objective, ce, z, leaves):
    gradients = torch.autograd.grad(objective * 0.5, leaves)
    names = ("objective", "ce", "z", "hidden", "weight", "bias")
    return dict(zip(names, (objective.detach(), ce, z, *gradients), strict=True))


def ours(inputs, settings, dtype=None):
    *leaves, labels = inputs
    with torch.autocast(labels.device.type, dtype, enabled=dtype is not None):
        return results(*project(*leaves, 0.4, labels, settings), leaves)


def torchs(inputs, settings):
    *leaves, labels = inputs
    logits = F.linear(*(x.double() for x in leaves)) * 0.4
    ce = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none").sum(1)
    z = (logits.logsumexp(2).square() * (labels != IGNORED)).sum(1)
    return results(settings.scale * (ce + settings.z_multiplier * z).sum(), ce, z, leaves)
