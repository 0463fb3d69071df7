"""One transformer block, and which parts of it are recomputed in the backward pass."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from olmo_resume.config import ModelConfig
from olmo_resume.model.activations import ACTIVATIONS
from olmo_resume.model.attention.kernels import attend
from olmo_resume.model.masks import Visibility
from olmo_resume.model.norms import Norm
from olmo_resume.model.rotary import Rotation
from olmo_resume.model.sizes import mlp_inner_width, plain_mlp_width, qk_norm_sizes, qkv_widths

T = TypeVar("T")

# Whether a strategy recomputes the whole block with this index.
RECOMPUTES_BLOCK: dict[str | None, Callable[[int], bool]] = {
    None: lambda index: False,
    "fine_grained": lambda index: False,
    "whole_layer": lambda index: True,
    "one_in_two": lambda index: index % 2 == 0,
    "one_in_three": lambda index: index % 3 == 0,
    "one_in_four": lambda index: index % 4 == 0,
    "one_in_eight": lambda index: index % 8 == 0,
    "two_in_three": lambda index: index % 3 != 0,
    "three_in_four": lambda index: index % 4 != 0,
}


class Block(nn.Module):
    """OLMo's `sequential` block, or its `llama` block, which projects Q, K and V apart."""

    def __init__(self, config: ModelConfig, index: int, strategy: str | None) -> None:
        super().__init__()
        width, bias = config.d_model, config.include_bias
        self.kernel = "sdpa"  # The model chooses one for all its blocks.
        self.head_size, self.clip_qkv = config.head_size, config.clip_qkv
        self.widths = qkv_widths(config)
        self.llama = config.block_type == "llama"
        self.norm_after = config.norm_after and not self.llama
        self.attention_dropout = config.attention_dropout
        self.residual_dropout = config.residual_dropout
        self.activation = ACTIVATIONS[config.activation_type]
        # A flag, where a wrapper module would change the parameters' names.
        self.recompute_whole = RECOMPUTES_BLOCK[strategy](index)
        self.recompute_parts = strategy == "fine_grained"

        qkv_bias = bias or config.qkv_bias
        if self.llama:
            linears = (nn.Linear(width, n, qkv_bias) for n in self.widths)
            self.q_proj, self.k_proj, self.v_proj = linears
        else:
            self.att_proj = nn.Linear(width, sum(self.widths), qkv_bias)
        self.qk_norm = config.attention_layer_norm
        self.norm_by_head = config.attention_layer_norm_by_head
        if self.qk_norm:
            affine = config.attention_layer_norm_with_affine
            self.q_norm, self.k_norm = (Norm(config, n, affine) for n in qk_norm_sizes(config))
        self.attn_out = nn.Linear(self.widths[0], width, bias)
        self.attn_norm = Norm(config, width, config.layer_norm_with_affine)
        self.mlp_width = plain_mlp_width(config, index)
        if self.mlp_width:
            self.ff_proj = nn.Linear(width, self.mlp_width, bias)
            self.ff_out = nn.Linear(mlp_inner_width(config, self.mlp_width), width, bias)
        self.ff_norm = Norm(config, width, config.layer_norm_with_affine)

    def forward(self, x: Tensor, rotation: Rotation | None, visibility: Visibility) -> Tensor:
        return self._run(self.recompute_whole, self._branches, x, rotation, visibility)

    def _branches(self, x: Tensor, rotation: Rotation | None, visibility: Visibility) -> Tensor:
        x = self._attention_branch(x, rotation, visibility)
        if self.norm_after:
            return self._add(x, self._part(self.ff_norm, self._mlp(x)))
        return self._add(x, self._mlp(self._part(self.ff_norm, x)))

    def _attention_branch(
        self, x: Tensor, rotation: Rotation | None, visibility: Visibility
    ) -> Tensor:
        if self.norm_after:
            return self._add(
                x, self._part(self.attn_norm, self._attention(x, rotation, visibility))
            )
        return self._add(x, self._attention(self._part(self.attn_norm, x), rotation, visibility))

    def _add(self, x: Tensor, branch: Tensor) -> Tensor:
        return x + F.dropout(branch, self.residual_dropout, self.training)

    def _mlp(self, x: Tensor) -> Tensor:
        return self.ff_out(self._part(self.activation, self.ff_proj(x)))

    def _attention(self, x: Tensor, rotation: Rotation | None, visibility: Visibility) -> Tensor:
        if self.llama:
            q, k, v = (self._clip(linear(x)) for linear in (self.q_proj, self.k_proj, self.v_proj))
        else:
            q, k, v = self._clip(self.att_proj(x)).split(self.widths, dim=-1)
        return self.attn_out(self._part(self._mix, q, k, v, rotation, visibility))

    def _clip(self, x: Tensor) -> Tensor:
        return x if self.clip_qkv is None else x.clamp(-self.clip_qkv, self.clip_qkv)

    def _mix(
        self, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None, visibility: Visibility
    ) -> Tensor:
        if self.qk_norm and not self.norm_by_head:
            q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)
        q, k, v = (x.unflatten(-1, (-1, self.head_size)) for x in (q, k, v))
        if self.qk_norm and self.norm_by_head:
            q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)

        def over_the_sequence(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if rotation is not None:
                q = rotation.apply(q)
                k = rotation.apply(k)
            dropout = self.attention_dropout if self.training else 0.0
            return attend(self.kernel, q, k, v, visibility, dropout)

        if visibility.piece is None:
            return over_the_sequence(q, k, v).flatten(2)
        return visibility.piece.attend(over_the_sequence, q, k, v).flatten(2)

    def _part(self, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        return self._run(self.recompute_parts, function, *inputs)

    def _run(self, recompute: bool, function: Callable[..., T], *inputs: Any) -> T:
        if not (recompute and self.training):
            return function(*inputs)
        return checkpoint(function, *inputs, use_reentrant=False)
