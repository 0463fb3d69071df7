"""One layer's experts: sorts the tokens by expert, has each expert run its own, and sorts back."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from olmo_resume.config import ModelConfig
from olmo_resume.distributed.collectives import Background
from olmo_resume.distributed.experts import SpreadLayer
from olmo_resume.model.experts.products import PLAIN, GroupedMLP, Groups
from olmo_resume.model.loss import compute_dtype
from olmo_resume.model.sizes import mlp_inner_width

T = TypeVar("T")


class Stack(nn.Module):
    """A matrix for each expert, one below the other, so that any number of ranks can share them."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.shape = outputs, inputs
        self.weight = nn.Parameter(torch.empty(experts * outputs, inputs))
        nn.init.normal_(self.weight, std=inputs**-0.5)

    def matrices(self, rows: Tensor) -> Tensor:
        """Those of the experts whose rows these are."""
        return rows.view(-1, *self.shape)


class Experts(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.moe is not None
        self.count, self.activation = config.moe.experts, config.activation_type
        self.ff_proj = Stack(self.count, inputs=config.d_model, outputs=config.mlp_width)
        self.ff_out = Stack(self.count, inputs=mlp_inner_width(config), outputs=config.d_model)
        self.products = PLAIN  # Until the engine has checked the grouped ones.
        self.spread: SpreadLayer | None = None  # Under expert parallelism, sharding sets it.

    @property
    def stacks(self) -> tuple[Stack, Stack]:
        return self.ff_proj, self.ff_out

    @property
    def can_spread(self) -> bool:
        """Whether it holds just its two weights. Other ranks would run nothing that a fork adds."""
        names = {name for name, _ in self.named_parameters()}
        return names == {"ff_proj.weight", "ff_out.weight"} and len(list(self.modules())) == 3

    @torch.compiler.disable  # The shapes inside depend on the tokens.
    def forward(self, x: Tensor, choices: Tensor, meanwhile: Callable[[], T]) -> tuple[Tensor, T]:
        """Each token's results, as [token, choice, width], and what `meanwhile` returns.

        That is called while the results are on their way back from other ranks.
        """
        if self.spread:
            choices = self.spread.ranks.renumber(choices, self.count)
        by_expert, order = choices.flatten().int().sort(stable=True)
        numbers = torch.arange(self.count + 1, dtype=torch.int32, device=x.device)
        counts = torch.searchsorted(by_expert, numbers).diff()
        places = order.argsort()
        rows = _Select.apply(x.to(compute_dtype(x)), order // choices.shape[1], places)
        in_flight: list[Background] = []
        with torch.autocast(x.device.type, enabled=False):
            results = self._run(rows, counts, in_flight)
        try:
            other = meanwhile()
        finally:  # A recomputation ends by an exception, as soon as it has all that it needs.
            for transfer in in_flight:
                transfer.wait()
        return _Select.apply(results, places, order).unflatten(0, choices.shape), other

    def _run(self, rows: Tensor, counts: Tensor, in_flight: list[Background]) -> Tensor:
        stacks = self.stacks
        if self.spread is None:
            mlp = GroupedMLP(self.products, self.activation, Groups(counts[None], len(rows)))
            up, down = (each.matrices(each.weight.to(rows.dtype)) for each in stacks)
            return _OnThisRank.apply(rows, up, down, mlp)
        # Autograd never sees these weights. This has it call the backward pass for their sake.
        trains = torch.is_grad_enabled() and any(each.weight.requires_grad for each in stacks)
        anchor = torch.empty(0, device=rows.device, requires_grad=trains)
        return _OnTheirRanks.apply(rows, anchor, counts, self, in_flight)


class _Select(torch.autograd.Function):
    """Takes each row equally often. The gradients of its copies are added in a fixed order, where
    autograd's would be scattered. `places` lists where the copies of each row went."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.places, ctx.rows = places, len(x)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        copies = grad.index_select(0, ctx.places)
        if len(copies) > ctx.rows:
            copies = copies.unflatten(0, (ctx.rows, -1)).sum(1)
        return copies, None, None


class _OnThisRank(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, up: Tensor, down: Tensor, mlp: GroupedMLP) -> Tensor:
        results, hidden = mlp.forward(rows, up, down)
        ctx.save_for_backward(rows, hidden, up, down)
        ctx.mlp = mlp
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, hidden, up, down), mlp = ctx.saved_tensors, ctx.mlp
        _, up_trains, down_trains, _ = ctx.needs_input_grad
        grad_rows, grad_hidden = mlp.backward(grad, hidden, up, down)
        grad_up = mlp.weight_gradient(grad_hidden, rows) if up_trains else None
        grad_down = mlp.weight_gradient(grad, mlp.activate(hidden)) if down_trains else None
        return grad_rows, grad_up, grad_down, None


class _OnTheirRanks(torch.autograd.Function):
    """The same arithmetic, by the ranks that serve the experts. Every rank of a set calls it."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        anchor: Tensor,
        counts: Tensor,
        experts: Experts,
        in_flight: list[Background],
    ) -> Tensor:
        spread = experts.spread
        assert spread is not None
        route = spread.ranks.route(counts, len(rows))
        rows, arrival = route.to_experts(rows)
        up, down = _served_matrices(experts, rows.dtype)
        groups = Groups(route.served, len(rows), on_host=route.served_on_host)
        mlp = GroupedMLP(experts.products, experts.activation, groups)
        arrival.wait()
        results, hidden = mlp.forward(rows, up, down)
        results, arrival = route.to_tokens(results)
        in_flight.append(arrival)
        spread.after_forward(rows.dtype, needs_backward=any(ctx.needs_input_grad))
        ctx.save_for_backward(rows, hidden)
        ctx.experts = experts
        ctx.route = route
        ctx.mlp = mlp
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, hidden = ctx.saved_tensors
        experts = ctx.experts
        mlp = ctx.mlp
        grad, arrival = ctx.route.to_experts(grad)
        up, down = _served_matrices(experts, rows.dtype)
        active = mlp.activate(hidden)
        arrival.wait()
        grad_rows, grad_hidden = mlp.backward(grad, hidden, up, down)
        grad_rows, arrival = ctx.route.to_tokens(grad_rows)
        experts.spread.after_backward(rows.dtype)
        factors = {experts.ff_proj: (grad_hidden, rows), experts.ff_out: (grad, active)}
        experts.spread.add_gradients(
            {
                stack: mlp.weight_gradient(grad_output, inputs)
                for stack, (grad_output, inputs) in factors.items()
                if stack.weight.requires_grad
            }
        )
        arrival.wait()
        return grad_rows, None, None, None, None


def _served_matrices(experts: Experts, dtype: torch.dtype) -> list[Tensor]:
    assert experts.spread is not None
    rows = experts.spread.served_rows(dtype)
    return [stack.matrices(rows[stack]) for stack in experts.stacks]
