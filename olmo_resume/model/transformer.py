"""The whole model: embeddings, blocks and head."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from olmo_resume.config import ModelConfig
from olmo_resume.errors import ConfigError, DataError
from olmo_resume.model.attention.kernels import KERNELS, mask_form
from olmo_resume.model.block import RECOMPUTES_BLOCK, Block
from olmo_resume.model.experts.block import ExpertBlock
from olmo_resume.model.loss import Losses, LossSettings, compute_dtype, project
from olmo_resume.model.masks import build_visibility, real_tokens_of
from olmo_resume.model.norms import Norm
from olmo_resume.model.pieces import SequencePiece
from olmo_resume.model.rotary import Rotation
from olmo_resume.model.sizes import learns_positions


class Head(nn.Linear):
    """An untied head. The loss runs inside its call, where FSDP has gathered the weight."""

    def forward(  # type: ignore[override]
        self,
        hidden: Tensor,
        logit_scale: float = 1.0,
        labels: Tensor | None = None,
        loss: LossSettings | None = None,
    ) -> Tensor | Losses:
        return project(hidden, self.weight, self.bias, logit_scale, labels, loss or LossSettings())


class Trunk(nn.Module):
    """Holds the parts, so that their names begin with `transformer.` as OLMo's do."""

    def __init__(self, config: ModelConfig, strategy: str | None) -> None:
        super().__init__()
        width = config.d_model
        rows = config.embedding_rows
        affine = config.layer_norm_with_affine
        self.wte = nn.Embedding(rows, width)
        if config.embedding_layer_norm:
            self.emb_norm = Norm(config, width, affine)
        if learns_positions(config):
            self.wpe = nn.Embedding(config.max_sequence_length, width)
        with_experts = set(config.expert_layers)
        self.blocks = nn.ModuleList(
            (ExpertBlock if index in with_experts else Block)(config, index, strategy)
            for index in range(config.n_layers)
        )
        self.ln_f = Norm(config, width, affine)
        if not config.weight_tying:
            self.ff_out = Head(width, rows, config.include_bias)


class Transformer(nn.Module):
    """Classic OLMo's decoder, with its options and those of OLMo 3, Llama, Mistral and Qwen.

    Its only buffers are the routers' biases. Build it on the meta device, shard it, and then fill
    its parameters from `init.initial_rows` or a checkpoint.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        attention: str = "sdpa",
        activation_checkpointing: str | None = None,
    ) -> None:
        super().__init__()
        if activation_checkpointing not in RECOMPUTES_BLOCK:
            raise ConfigError(
                f"No activation_checkpointing strategy {activation_checkpointing!r}. "
                f"Use one of {tuple(RECOMPUTES_BLOCK)}."
            )
        self.config, self.transformer = config, Trunk(config, activation_checkpointing)
        self.use_attention(attention)

    def use_attention(self, kernel: str) -> None:
        if kernel not in KERNELS:
            raise ConfigError(f"No attention kernel {kernel!r}. Use one of {KERNELS}.")
        self.kernel = kernel
        for block in self.modules():  # A fork may have wrapped them.
            if isinstance(block, Block):
                block.kernel = kernel

    def forward(
        self,
        input_ids: Tensor,
        *,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        doc_lens: Tensor | np.ndarray | None = None,
        position_ids: Tensor | None = None,
        unpadded: Tensor | None = None,
        labels: Tensor | None = None,
        loss: LossSettings | None = None,
        piece: SequencePiece | None = None,
    ) -> Tensor | Losses:
        """Give the logits or, where `labels[:, t]` is the target of position t, the losses.

        Pass `doc_lens` as a NumPy array, which FSDP leaves on the host: nothing then waits.
        `position_ids` choose among learned positions. Rotations and ALiBi go by distances alone.
        `unpadded` is false at a packed batch's padding, which routers leave out of their balance.
        With a `piece`, the arguments are still the whole sequence's, and the result is the piece's.
        """
        config, parts = self.config, self.transformer
        x = self._embed(input_ids, position_ids, piece)
        labels = piece.of(labels) if piece and labels is not None else labels
        windows = [config.window(index) for index in range(len(parts.blocks))]
        shared = {
            window: (
                Rotation(config, input_ids.shape[1], x.device, window) if config.rope else None,
                build_visibility(
                    config,
                    input_ids,
                    compute_dtype(x),
                    attention_mask=attention_mask,
                    attention_bias=attention_bias,
                    doc_lens=doc_lens,
                    window=window,
                    form=mask_form(self.kernel),
                ).for_piece(piece),
            )
            for window in dict.fromkeys(windows)
        }
        if config.moe:
            mask = attention_mask if unpadded is None else unpadded
            real = real_tokens_of(config, input_ids, mask)
            for _, visibility in shared.values():
                visibility.real_tokens = piece.of(real) if piece else real
        for block, window in zip(parts.blocks, windows, strict=True):
            x = block(x, *shared[window])
        x = parts.ln_f(x)
        logit_scale = config.d_model**-0.5 if config.scale_logits else 1.0
        if config.weight_tying:
            return project(x, parts.wte.weight, None, logit_scale, labels, loss or LossSettings())
        if not isinstance(parts.ff_out, Head):  # A fork's.
            return parts.ff_out(x) * logit_scale
        return parts.ff_out(x, logit_scale, labels, loss)

    def _embed(
        self, input_ids: Tensor, position_ids: Tensor | None, piece: SequencePiece | None
    ) -> Tensor:
        config = self.config
        parts = self.transformer
        length = input_ids.shape[1]
        x = parts.wte(piece.of(input_ids) if piece else input_ids)
        if config.embedding_layer_norm:
            x = parts.emb_norm(x).to(x.dtype)
        if learns_positions(config):
            if length > config.max_sequence_length:
                raise DataError(
                    f"A sequence has {length} tokens, but the model has learned only "
                    f"{config.max_sequence_length} positions. Shorten it."
                )
            positions = (
                parts.wpe.weight[:length] if position_ids is None else parts.wpe(position_ids)
            )
            x = x + (piece.of(positions, dim=-2) if piece else positions)
        return F.dropout(x, config.embedding_dropout, self.training)
