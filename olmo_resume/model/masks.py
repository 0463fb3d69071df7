"""Which keys each query sees: causality, ALiBi, padding and document boundaries."""

import numpy as np
import torch
from torch import Tensor

from olmo_resume.config import ModelConfig
from olmo_resume.errors import DataError


class Visibility:
    """One microbatch's mask, built once for all blocks. With neither field, it is only causal."""

    def __init__(self, bias: Tensor | None = None, boundaries: Tensor | None = None) -> None:
        self.bias = bias  # Added to the scores of [batch, head, query, key]. Includes causality.
        self.boundaries = boundaries  # Where documents start in the flattened batch, and its end.


def build_visibility(
    config: ModelConfig,
    input_ids: Tensor,
    dtype: torch.dtype,
    *,
    attention_mask: Tensor | None,
    attention_bias: Tensor | None,
    doc_lens: Tensor | np.ndarray | None,
    takes_boundaries: bool,
) -> Visibility:
    """Combine the masks, as document boundaries alone if the kernel takes those."""
    device, length = input_ids.device, input_ids.shape[1]
    dense = config.alibi or attention_mask is not None or attention_bias is not None
    if not dense and doc_lens is None:
        return Visibility()
    if doc_lens is not None:
        doc_lens = _whole_rows(torch.as_tensor(doc_lens), length)
        if takes_boundaries and not dense:
            return Visibility(boundaries=_boundaries(doc_lens, device))

    positions = torch.arange(length, device=device)
    offsets = (positions - positions[:, None])[None, None]  # The key's, from its query.
    lowest = torch.finfo(dtype).min
    if config.alibi:
        heads = torch.arange(1, config.n_heads + 1, device=device, dtype=torch.float32)
        slopes = 1 / 2 ** (heads * (config.alibi_bias_max / config.n_heads))
        bias = (offsets * slopes[:, None, None]).to(dtype)
    else:
        bias = torch.zeros_like(offsets, dtype=dtype)
    if attention_bias is not None:
        given = attention_bias[..., :length, :length]
        given = given[:, None] if given.ndim == 3 else given
        if given.is_floating_point():
            bias = (bias + given).clamp_(min=lowest).to(dtype)
        else:
            bias = torch.where(given.bool(), bias, lowest)
    if attention_mask is not None:
        bias = torch.where(attention_mask.bool()[:, None, None, :], bias, lowest)
    hidden = offsets > 0
    if doc_lens is not None:
        documents = torch.arange(doc_lens.numel()).repeat_interleave(doc_lens.flatten())
        documents = _send(documents, device).view(-1, 1, length, 1)
        hidden = hidden | (documents != documents.transpose(2, 3))
    bias = torch.where(hidden, -torch.inf, bias)
    if attention_mask is not None or attention_bias is not None:
        # A query that sees only padding has every score near `lowest`, where the fused kernels
        # lose their normalizer to rounding and give wrong gradients. A shift changes no softmax.
        bias -= bias.amax(dim=-1, keepdim=True)
    return Visibility(bias=bias)


def _whole_rows(doc_lens: Tensor, length: int) -> Tensor:
    """Make any padding after a row's last document a document of its own."""
    doc_lens = doc_lens.cpu().long()
    rest = length - doc_lens.sum(dim=1, keepdim=True)
    doc_lens = torch.cat((doc_lens, rest), dim=1)
    if (doc_lens < 0).any():
        raise DataError(
            f"A row of doc_lens is negative or adds up to more than its {length} tokens. "
            "Check the dataset that made it."
        )
    return doc_lens


def _boundaries(doc_lens: Tensor, device: torch.device) -> Tensor:
    ends = doc_lens[doc_lens > 0].cumsum(0)
    boundaries = _send(torch.cat((ends.new_zeros(1), ends)).int(), device)
    # The number of documents varies, and must not make a compiled block compile again.
    torch._dynamo.maybe_mark_dynamic(boundaries, 0)
    return boundaries


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
