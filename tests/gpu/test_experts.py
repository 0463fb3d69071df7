"""The experts' products on a device, at OLMoE's widths. A CPU runs them as toys."""

import pytest
import torch

from olmo_resume.model.experts.products import GROUPED, PLAIN, GroupedMLP, Groups, check_grouped
from tests.model.build import DEVICES

# Rows for each microbatch and expert.
COUNTS = [[0, 1, 700, 3], [2100, 0, 17, 2], [0, 0, 0, 0], [129, 1500, 1, 64]]


def widths(device):
    return (2048, 1024) if device == "cuda" else (64, 32)


def needs_a_grouped_kernel(device):
    if device == "cuda" and (torch.version.hip or torch.cuda.get_device_capability()[0] != 9):
        pytest.skip("torch is known to have a grouped kernel for the H100 and its kin")


@pytest.mark.parametrize("device", DEVICES)
def test_the_grouped_product_passes_the_check_at_a_start(device):
    needs_a_grouped_kernel(device)
    width, inner = widths(device)
    for shape in ((2 * inner, width), (width, inner)):
        check_grouped(shape, torch.device(device), torch.bfloat16)


@pytest.mark.parametrize("products", [PLAIN, GROUPED], ids=["plain", "grouped"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_microbatch_has_the_same_bits_alone_and_beside_others(device, products):
    if products is GROUPED:
        needs_a_grouped_kernel(device)
    (width, inner), sizes = widths(device), [sum(each) for each in COUNTS]
    torch.manual_seed(0)
    shapes = (4, 2 * inner, width), (4, width, inner), (sum(sizes), width), (sum(sizes), width)
    up, down, rows, grad = (torch.randn(each, device=device).bfloat16() / 8 for each in shapes)

    def both_passes(counts, rows, grad):
        groups = Groups(torch.tensor(counts, device=device), len(rows), on_host=counts)
        mlp = GroupedMLP(products, "swiglu", groups)
        results, hidden = mlp.forward(rows, up, down)
        grad_rows, grad_hidden = mlp.backward(grad, hidden, up, down)
        return results, grad_rows, mlp.weight_gradient(grad_hidden, rows)

    together = both_passes(COUNTS, rows, grad)
    parts = zip(COUNTS, rows.split(sizes), grad.split(sizes), strict=True)
    alone = [both_passes([counts], x.clone(), dx.clone()) for counts, x, dx in parts]
    for found, expected in zip(together, zip(*alone, strict=True), strict=True):
        assert found.equal(torch.cat(expected))
