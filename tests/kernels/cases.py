"""The fused kernels against their twins, on a GPU or in Triton's interpreter.

`test_interpreted.py` runs this file in a process that has TRITON_INTERPRET set, and
`tests/gpu/test_kernels.py` runs the same cases on a device.
"""

import mmap
import os
import random
from itertools import pairwise

import pytest
import torch

from olmo_resume.config import OptimizerConfig
from olmo_resume.distributed.digests import Digester
from olmo_resume.distributed.shards import Shard
from olmo_resume.kernels import digests, loss, norms, selection, sums
from olmo_resume.kernels.kernel import expect_close, noise
from olmo_resume.model.loss import LossSettings
from olmo_resume.optim.optimizer import Optimizer
from tests.model import losses
from tests.model.build import assert_near

DEVICE = torch.device("cpu" if os.environ.get("TRITON_INTERPRET") else "cuda")
# The vendors' matrix libraries have this one, and a CPU's has not.
NAMES = [name for name in selection.NAMES if DEVICE.type == "cuda" or name != "add_product"]
NAME = "transformer.blocks.0.ff_out.weight"


@pytest.fixture
def fused():
    selection.use(NAMES)
    yield
    selection.use(())


@pytest.mark.parametrize("kernel", [k for k in selection.CHECKS if k.name in NAMES], ids=NAMES)
def test_each_kernel_passes_its_check_at_start(kernel):
    selection.CHECKS[kernel](DEVICE)


@pytest.mark.parametrize("seed", range(4))
def test_sums_norms_and_digests_equal_their_twins_at_any_size(seed):
    choose = random.Random(seed)
    shapes = [(choose.randrange(20), choose.choice([1, 255, 256, 257, 700])) for _ in range(3)]
    tensors = [noise(DEVICE, *shape, seed=seed) * 10 ** choose.randint(-9, 9) for shape in shapes]
    keys, rows = ([choose.getrandbits(bits) for _ in shapes] for bits in (63, 40))
    scales = torch.stack([2**22 / (1e-30 + x.abs().sum()) for x in tensors])

    def integers(dtype, *shape):
        return torch.zeros(shape, dtype=dtype, device=DEVICE)

    digests.digest.compare(lambda: (integers(torch.int64), tensors, keys, rows))
    norms.largest_exponents.compare(lambda: (integers(torch.int32, 3), tensors))
    norms.fixed_point_squares.compare(lambda: (integers(torch.int64, 3), tensors, scales))
    count, length = choose.randint(1, 9), choose.choice([1, 8191, 8192, 8193])
    terms = noise(DEVICE, count, length).to([torch.bfloat16, torch.float16][seed % 2])
    sums.add_rows.compare(
        lambda: (noise(DEVICE, length), terms, seed > 1, integers(torch.int32, count))
    )


def updated(config, cuts):
    """The state of a tensor that is held in these pieces, and its digests, after two updates."""
    weights, gradients = noise(DEVICE, 21, 259), noise(DEVICE, 2, 21, 259, seed=1)
    gradients[:, ::3] = 0
    pieces, total = [], 0
    for first, last in pairwise([0, *cuts, len(weights)]):
        shard = Shard(weights[first:last], weights.shape, first)
        optimizer = Optimizer(config, {NAME: shard})
        for gradient in gradients:
            found = optimizer.step({NAME: shard.holding(gradient[first:last])}, {NAME: 0.7}, 0.01)
        parts = {f"model/{NAME}": shard}, optimizer.moments
        assert found.tolist() == [Digester(part, DEVICE).local() for part in parts]
        pieces.append(torch.stack([shard.local, *(m.local for m in optimizer.moments.values())]))
        total += found
    return torch.cat(pieces, 1).unbind(), total


@pytest.mark.parametrize("selective", [False, True])
def test_an_update_is_the_same_at_any_offset_in_a_shard(fused, selective):
    config = OptimizerConfig(name="adamw", selective_updates=selective)
    whole = updated(config, [])
    expect_close(updated(config, [1, 1, 10]), whole)
    selection.use(())
    expect_close(whole[0], updated(config, [])[0], 1e-6)


@pytest.mark.parametrize("z_multiplier", [0.0, 0.01])
def test_the_fused_loss_is_torchs_with_z_loss_on_and_off(fused, z_multiplier):
    inputs = losses.head_inputs(DEVICE, tokens=7)
    settings = LossSettings(0.3, z_multiplier, fused=True)
    assert_near(losses.ours(inputs, settings), losses.torchs(inputs, settings), 1e-5)


def test_rows_beyond_two_billion_elements_are_reached():
    """Each row's offset is a product of two numbers that fit 32 bits, and itself does not."""
    stride, width = (1 << 30) + 16, 100
    if DEVICE.type == "cuda":
        memory = torch.empty(3 * stride, dtype=torch.float16, device=DEVICE)
    else:  # Pages that are never touched take no memory.
        memory = torch.frombuffer(mmap.mmap(-1, 6 * stride), dtype=torch.float16)
    far, near = memory.as_strided((3, width), (stride, 1)), noise(DEVICE, 3, width).half()
    far.copy_(near)
    totals = torch.empty(2, width, device=DEVICE)
    sums.add_rows.fused(totals[0], far, False, None)
    sums.add_rows.plain(totals[1], near, False, None)
    expect_close(*totals)
    found, expected = torch.empty(2, 2, 3, 1, device=DEVICE)
    targets, shares = torch.tensor([[1], [50], [99]], device=DEVICE), found.new_ones(3, 1)
    loss.cross_entropy.fused(far, *found, targets, shares, 0.0)
    loss.cross_entropy.plain(near, *expected, targets, shares, 0.0)
    expect_close((far, found), (near, expected), 1e-3)
