"""The head's losses against torch's own, and what `fused_loss` keeps in memory."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from olmo_resume.model.loss import LossSettings, project
from tests.model.build import DEVICES, assert_near, assert_same_bits
from tests.model.losses import head_inputs, ours, torchs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("z_multiplier", [0.0, 0.05])
@pytest.mark.parametrize(
    ("dtype", "scale", "tolerance"),
    [(None, 1e-3, 2e-6), (torch.bfloat16, 1e-3, 2e-2), (torch.float16, 1024 * 1e-3, 2e-3)],
)
def test_losses_and_gradients_equal_torchs(device, fused, z_multiplier, dtype, scale, tolerance):
    inputs, settings = head_inputs(device), LossSettings(scale, z_multiplier, fused)
    found = ours(inputs, settings, dtype)
    assert_near(found, torchs(inputs, settings), tolerance)
    assert_same_bits(ours(inputs, settings, dtype), found)
    assert found["ce"].dtype == found["z"].dtype == torch.float32
    assert found["ce"][1] == 0 and not found["hidden"][1].any()


@pytest.mark.parametrize("device", DEVICES)
def test_fused_agrees_with_plain_and_neither_logs_z_as_cross_entropy(device):
    inputs, settings = head_inputs(device), LossSettings(1e-3, 0.05, True)
    fused = ours(inputs, settings)
    assert_near(fused, ours(inputs, replace(settings, fused=False)), 1e-6)
    assert_same_bits(fused["ce"], ours(inputs, replace(settings, z_multiplier=0.0))["ce"])


def test_a_target_whose_probability_underflows_keeps_a_finite_loss():
    inputs, settings = head_inputs(spread=100.0), LossSettings(1.0, 1e-4, True)
    assert_near(ours(inputs, settings), torchs(inputs, settings), 1e-4)


def test_the_loss_scale_keeps_fp16_gradients_from_underflowing():
    inputs, settings = head_inputs(), LossSettings(1e-8, 0.0, True)
    assert not ours(inputs, settings, torch.float16)["hidden"].any()
    scaled = replace(settings, scale=1e-8 * 2**24)
    assert_near(ours(inputs, scaled, torch.float16), torchs(inputs, scaled), 5e-3)


@pytest.mark.parametrize("fused", [False, True])
def test_a_logit_that_is_not_finite_reaches_the_loss(fused):
    hidden, weight, bias, labels = head_inputs()
    bias.data[7] = torch.inf
    assert (
        not project(hidden, weight, bias, 1.0, labels, LossSettings(fused=fused)).ce[2].isfinite()
    )


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize(("fused", "rows"), [(False, 903), (True, 256)])
def test_fused_never_makes_all_the_logits(fused, rows):
    with LargestTensor() as largest:
        ours(head_inputs(), LossSettings(fused=fused))
    assert largest.elements == rows * 211


def test_no_product_is_made_twice_and_evaluation_makes_no_gradient():
    *leaves, labels = head_inputs()
    product = 2 * 903 * 24 * 211
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as training:
        trained = ours((*leaves, labels), LossSettings(fused=True))
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=in_place) as evaluation:
        evaluated = project(*leaves, 0.4, labels, LossSettings(fused=True))
    assert (training.get_total_flops(), evaluation.get_total_flops()) == (3 * product, product)
    assert_same_bits(evaluated.ce, trained["ce"])
