"""Chooses each token's experts, in fp32, and measures how evenly it has chosen."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from olmo_resume.config.sections import MoEConfig
from olmo_resume.kernels.kernel import to_device
from olmo_resume.model.pieces import SequencePiece

_SMALLEST_SUM = 1e-20  # Sigmoid scores can all round to zero.


class Balance(NamedTuple):
    """Of the tokens that are not padding."""

    load: Tensor  # int64 [experts]: how many chose each.
    loss: Tensor  # 1 where the load is even.
    z_loss: Tensor


class Routing(NamedTuple):
    choices: Tensor  # int64 [tokens, top_k], the best first.
    weights: Tensor  # fp32 [tokens, top_k]
    balance: Balance | None  # Only in training.


class Router(nn.Module):
    bias: Tensor  # Added to the scores to choose, but not to weigh. No gradient moves it.

    def __init__(self, width: int, settings: MoEConfig) -> None:
        super().__init__()
        self.experts, self.top_k = settings.experts, settings.top_k
        self.sigmoid, self.renormalize = settings.scores == "sigmoid", settings.renormalize
        self.weight = nn.Parameter(torch.empty(settings.experts, width))
        nn.init.normal_(self.weight, std=width**-0.5)
        # It has values even in a model that is built on the meta device.
        self.register_buffer("bias", torch.zeros(self.experts, dtype=torch.float32, device="cpu"))

    def forward(
        self, x: Tensor, real: Tensor | None = None, piece: SequencePiece | None = None
    ) -> Routing:
        """`x` has a row for each token, and `real` is false for those that are padding."""
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.float(), self.weight.float())
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(-1)
        # A tie goes to the lower number. `topk` would leave that to the device.
        ranking = (scores.detach() + self.bias).argsort(dim=-1, descending=True, stable=True)
        choices = ranking[:, : self.top_k].contiguous()
        # A mask, since `bincount` waits for a GPU, and `gather`'s gradient is a scatter.
        chosen = choices[..., None] == torch.arange(self.experts, device=x.device)
        weights = torch.where(chosen, scores[:, None], 0.0).sum(-1)
        if self.renormalize:
            weights = _as_shares(weights)
        if not self.training:
            return Routing(choices, weights, balance=None)
        real = chosen.new_ones(len(x)) if real is None else real.flatten()
        shares = _as_shares(scores) if self.sigmoid else scores
        return Routing(choices, weights, self._balance(logits, shares, chosen.any(1), real, piece))

    def _balance(
        self,
        logits: Tensor,
        shares: Tensor,
        chosen: Tensor,
        real: Tensor,
        piece: SequencePiece | None,
    ) -> Balance:
        """Both losses are over the whole microbatch: the mean of its pieces' values is its own."""
        load = (chosen & real[:, None]).sum(0)
        whole_load = piece.sum(load) if piece else load
        assignments = whole_load.sum().clamp(min=1)
        tokens_in_a_piece = assignments / (self.top_k * (piece.count if piece else 1))
        mean_shares = torch.where(real[:, None], shares, 0.0).sum(0) / tokens_in_a_piece
        squares = torch.where(real, logits.logsumexp(-1).square(), 0.0)
        return Balance(
            load=load,
            loss=self.experts * (whole_load / assignments * mean_shares).sum(),
            z_loss=squares.sum() / tokens_in_a_piece,
        )

    def move_bias(self, load: np.ndarray, rate: float) -> None:
        """Raise that of each expert below the mean load, and lower that of each above it."""
        directions = np.sign(load.sum() - load * self.experts).astype(np.float32)
        self.bias.add_(to_device(directions * np.float32(rate), self.bias.device))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast of the model leaves the bias in fp32, where its small steps still count."""
        bias = self.bias
        super()._apply(fn, recurse)
        if self.bias.dtype != torch.float32:
            self.bias = bias.to(self.bias.device)
        return self


def _as_shares(scores: Tensor) -> Tensor:
    return scores / scores.sum(-1, keepdim=True).clamp(min=_SMALLEST_SUM)
