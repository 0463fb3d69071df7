"""The experts' arithmetic, over rows that lie in groups: one for each microbatch and expert.

A group's bits must not depend on the groups beside it, since those change with the layout. So no
product takes two groups as one matrix, and no kernel may round by where a group lies in memory.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from olmo_resume.distributed.experts import counts_on_host
from olmo_resume.kernels.kernel import Mismatch, expect_close
from olmo_resume.model.activations import ACTIVATIONS, GRADIENTS

# MKL and cuBLAS choose kernels by their operands' addresses, up to these multiples of bytes.
_ALIGNMENT = {"cpu": 64, "cuda": 256}
_GROUPED_ALIGNMENT = {"cpu": 64, "cuda": 16}  # On a CPU, `grouped_mm` calls MKL for each group.
_MOST_GROUPS_ON_A_GPU = 1023  # One block of threads lays out the kernel's groups.
_CPU_VECTOR_LOOP = 64  # The most elements that one turn of an elementwise loop takes.


class Groups:
    """`counts[m, e]` rows are microbatch m's for expert e. They lie in that order."""

    def __init__(self, counts: Tensor, rows: int, on_host: list[list[int]] | None = None) -> None:
        self._counts = counts
        self._rows = rows
        self._on_host = on_host

    @cached_property
    def sizes_by_microbatch(self) -> list[list[int]]:
        """Unless they were given, this waits for the device."""
        return self._on_host or [counts_on_host(self._counts[0], self._rows)]

    @cached_property
    def sizes(self) -> list[int]:
        return list(chain.from_iterable(self.sizes_by_microbatch))

    @cached_property
    def ends(self) -> Tensor:
        return self._counts.flatten().cumsum(0, dtype=torch.int32)

    @cached_property
    def ends_by_microbatch(self) -> Tensor:
        return self._counts.cumsum(1, dtype=torch.int32)


class Products(NamedTuple):
    # Each group's rows times its expert's matrix.
    multiply: Callable[[Tensor, Tensor, Groups], Tensor]
    # For each group, its rows of the first tensor, transposed, times its rows of the second.
    contract: Callable[[Tensor, Tensor, Groups], Tensor]


def _is_aligned(x: Tensor) -> bool:
    return x.storage_offset() * x.itemsize % _ALIGNMENT[x.device.type] == 0


def _aligned(x: Tensor) -> Tensor:
    return x if _is_aligned(x) else x.clone()


def _one_product(a: Tensor, b: Tensor, into: Tensor) -> None:
    if _is_aligned(into):
        torch.mm(_aligned(a), _aligned(b), out=into)
    else:
        into.copy_(_aligned(a) @ _aligned(b))


def _multiply_one_by_one(rows: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
    results = rows.new_empty(len(rows), matrices.shape[2])
    own = matrices.unbind()
    parts = zip(rows.split(groups.sizes), results.split(groups.sizes), strict=True)
    for number, (part, into) in enumerate(parts):
        if len(part):
            _one_product(part, own[number % len(own)], into)
    return results


def _contract_one_by_one(a: Tensor, b: Tensor, groups: Groups) -> Tensor:
    results = a.new_empty(len(groups.sizes), a.shape[1], b.shape[1])
    for left, right, into in zip(
        a.split(groups.sizes), b.split(groups.sizes), results, strict=True
    ):
        if len(left):
            _one_product(left.t(), right, into)
        else:
            into.zero_()
    return results


def _multiply_grouped(rows: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
    """The kernel takes a matrix for each group, so one call for all would need copies of them."""
    if not len(rows):
        return rows.new_empty(0, matrices.shape[2])
    if len(groups.ends_by_microbatch) == 1:
        return torch._grouped_mm(rows, matrices, groups.ends)
    parts = rows.split([sum(sizes) for sizes in groups.sizes_by_microbatch])
    pairs = zip(parts, groups.ends_by_microbatch, strict=True)
    return torch.cat([torch._grouped_mm(part, matrices, ends) for part, ends in pairs if len(part)])


def _contract_grouped(a: Tensor, b: Tensor, groups: Groups) -> Tensor:
    if not len(a):
        return a.new_zeros(len(groups.ends), a.shape[1], b.shape[1])
    return torch._grouped_mm(a.t(), b, groups.ends)


PLAIN = Products(_multiply_one_by_one, _contract_one_by_one)
GROUPED = Products(_multiply_grouped, _contract_grouped)


@dataclass(frozen=True)
class GroupedMLP:
    """Both passes of the experts' MLP. `up` and `down` are [expert, output, input]."""

    products: Products
    activation: str
    groups: Groups

    def forward(self, rows: Tensor, up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        """The results, and the hidden values that the backward pass needs."""
        hidden = self.products.multiply(rows, up.mT, self.groups)
        return self.products.multiply(self.activate(hidden), down.mT, self.groups), hidden

    def activate(self, hidden: Tensor) -> Tensor:
        return self._elementwise(ACTIVATIONS[self.activation], hidden)

    def backward(
        self, grad: Tensor, hidden: Tensor, up: Tensor, down: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the rows and of the hidden values."""
        grad_active = self.products.multiply(grad, down, self.groups)
        grad_hidden = self._elementwise(GRADIENTS[self.activation], grad_active, hidden)
        return self.products.multiply(grad_hidden, up, self.groups), grad_hidden

    def weight_gradient(self, grad_output: Tensor, inputs: Tensor) -> Tensor:
        """One for each group, in their order."""
        return self.products.contract(grad_output, inputs, self.groups)

    def _elementwise(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """A CPU rounds what is left after its vector loop in another way. Nothing is left only
        with one thread and whole turns in each row, or in each of SwiGLU's halves of it."""
        whole_turns = inputs[-1].shape[1] % (2 * _CPU_VECTOR_LOOP) == 0
        if not inputs[0].is_cpu or (whole_turns and torch.get_num_threads() == 1):
            return function(*inputs)
        parts = zip(*(each.split(self.groups.sizes) for each in inputs), strict=True)
        return torch.cat([function(*part) for part in parts])


def suits_grouped(
    experts: int, widths: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> bool:
    """On a GPU, torch has a grouped kernel only for bf16. In every layout, the product for the
    weights' gradients has as many groups as there are experts."""
    if device.type != "cpu" and (dtype != torch.bfloat16 or experts > _MOST_GROUPS_ON_A_GPU):
        return False
    return all(width * dtype.itemsize % _GROUPED_ALIGNMENT[device.type] == 0 for width in widths)


# Kernels choose their tiles by the mean size of a group, and have special cases for a few rows.
_SIZES = (0, 1, 300, 2, 0, 3, 17, 700)
_ROUNDING = 0.02


def check_grouped(
    shape: tuple[int, int], device: torch.device, dtype: torch.dtype, products: Products = GROUPED
) -> None:
    """Raise unless, for matrices of this shape, the products are right, wait for no device, and
    give each group the same bits alone, among a few others and among all."""
    generator = torch.Generator(device).manual_seed(0)

    def noise(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device).to(dtype)

    starts, matrices = [0, *accumulate(_SIZES)], noise(len(_SIZES), *shape)
    outputs, inputs = noise(starts[-1], shape[0]), noise(starts[-1], shape[1])

    def run(products: Products, first: int, stop: int) -> list[list[Tensor]]:
        """Each of these groups' three products."""
        sizes = list(_SIZES[first:stop])
        rows = slice(starts[first], starts[stop])
        groups = Groups(torch.tensor([sizes], device=device), sum(sizes), on_host=[sizes])
        x = inputs[rows].clone()
        grad = outputs[rows].clone()
        own = matrices[first:stop].clone()
        torch.full_like(own, torch.nan)  # A result that is left unwritten gets this memory.
        with _refusing_waits(device):
            by_weight = products.contract(grad, x, groups)
            forward = products.multiply(x, own.mT, groups).split(sizes)
            backward = products.multiply(grad, own, groups).split(sizes)
        return [list(each) for each in zip(forward, backward, by_weight, strict=True)]

    together = run(products, 0, len(_SIZES))
    expect_close(together, run(PLAIN, 0, len(_SIZES)), _ROUNDING)
    for first, stop in ((1, 2), (2, 3), (3, 7), (6, 8)):
        try:
            expect_close(run(products, first, stop), together[first:stop])
        except Mismatch:
            raise Mismatch("a group's bits depend on the other groups") from None


@contextmanager
def _refusing_waits(device: torch.device) -> Iterator[None]:
    """On a GPU that has no grouped kernel, torch reads the groups' ends at each product."""
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It calls itself a prototype, on every rank.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
