"""Which keys each query sees: causality, windows, ALiBi, padding and document boundaries."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from olmo_resume.config import ModelConfig
from olmo_resume.errors import DataError
from olmo_resume.kernels.kernel import to_device
from olmo_resume.model.pieces import SequencePiece

_BAND_MULTIPLE = 64  # Of the queries in a band. GPU kernels want aligned masks.

# How a kernel takes documents. Under the last two it takes a window as a number.
MaskForm = Literal["bias", "boundaries", "lengths"]


class Visibility:
    """One microbatch's mask, built once for all blocks of one window. By default, only causal."""

    def __init__(
        self,
        bias: Tensor | None = None,
        boundaries: Tensor | None = None,
        window: int | None = None,
        bands: Sequence[Tensor] = (),
        lengths: Tensor | None = None,
    ) -> None:
        self.bias = bias  # Added to the scores of [batch, head, query, key]. Includes causality.
        self.boundaries = boundaries  # Where documents start in the flattened batch, and its end.
        self.lengths = lengths  # Or their lengths, on the host, padded to one for each token.
        self.window = window  # With either of those: how many keys a query sees, its own included.
        # For other kernels: the bias of each run of queries, over just the keys near enough.
        self.bands = bands
        self.piece: SequencePiece | None = None  # Of the sequence, where this rank holds only that.
        self.real_tokens: Tensor | None = None  # For routers: false at this rank's padding.

    def for_piece(self, piece: SequencePiece | None) -> "Visibility":
        """The mask of the heads that the holder of this piece attends with."""
        if piece is None:
            return self

        def own(bias: Tensor) -> Tensor:
            return piece.of(bias) if bias.shape[1] > 1 else bias

        bias = None if self.bias is None else own(self.bias)
        bands = [own(band) for band in self.bands]
        part = Visibility(bias, self.boundaries, self.window, bands, self.lengths)
        part.piece = piece
        return part


def build_visibility(
    config: ModelConfig,
    input_ids: Tensor,
    dtype: torch.dtype,
    *,
    attention_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    doc_lens: Tensor | np.ndarray | None = None,
    window: int | None = None,
    form: MaskForm,
) -> Visibility:
    """Combine the masks, as a window and documents alone if the kernel takes those."""
    device, (rows, length) = input_ids.device, input_ids.shape[:2]
    window = window if window and window < length else None
    dense = config.alibi or attention_mask is not None or attention_bias is not None
    lengths = None if doc_lens is None else _whole_rows(doc_lens, length)
    if form == "lengths" and not dense:
        padded = np.zeros(rows * length, np.int32)
        own = np.full(rows, length) if lengths is None else lengths[lengths > 0]
        padded[: len(own)] = own
        return Visibility(lengths=torch.from_numpy(padded), window=window)
    if form == "boundaries" and not dense:
        boundaries = None if lengths is None else _boundaries(lengths, device)
        return Visibility(boundaries=boundaries, window=window)
    documents = None
    if lengths is not None:
        numbers = np.arange(lengths.size).repeat(lengths.flatten())
        documents = to_device(numbers, device).view(-1, 1, length)
    positions = torch.arange(length, device=device)

    def bias_of(queries: slice, keys: slice) -> Tensor:
        offsets = (positions[keys] - positions[queries, None])[None, None]  # From the query.
        lowest = torch.finfo(dtype).min
        if config.alibi:
            heads = torch.arange(1, config.n_heads + 1, device=device, dtype=torch.float32)
            slopes = 1 / 2 ** (heads * (config.alibi_bias_max / config.n_heads))
            bias = (offsets * slopes[:, None, None]).to(dtype)
        else:
            bias = torch.zeros_like(offsets, dtype=dtype)
        if attention_bias is not None:
            given = attention_bias[..., :length, :length]
            given = given.expand(*given.shape[:-2], length, length)[..., queries, keys]
            given = given[:, None] if given.ndim == 3 else given
            if given.is_floating_point():
                bias = (bias + given).clamp_(min=lowest).to(dtype)
            else:
                bias = torch.where(given.bool(), bias, lowest)
        if attention_mask is not None:
            bias = torch.where(attention_mask.bool()[:, None, None, keys], bias, lowest)
        hidden = offsets > 0
        if window:
            hidden |= offsets <= -window
        if documents is not None:
            hidden = hidden | (documents[..., queries, None] != documents[..., None, keys])
        bias = torch.where(hidden, -torch.inf, bias)
        if attention_mask is not None or attention_bias is not None:
            # A query that sees only padding has every score near `lowest`, where the fused kernels
            # lose their normalizer to rounding and give wrong gradients. A shift alters no softmax.
            bias -= bias.amax(dim=-1, keepdim=True)
        return bias

    plain = not dense and documents is None
    if not window:
        return Visibility() if plain else Visibility(bias=bias_of(slice(None), slice(None)))
    # Runs of half a window make time and memory grow with the length, not with its square.
    size = -(-window // (2 * _BAND_MULTIPLE)) * _BAND_MULTIPLE
    reach = -(-(window - 1) // size) * size
    bands: list[Tensor] = []
    for start in range(0, length, size):
        if plain and reach < start <= length - size:
            bands.append(bands[-1])
        else:
            stop = start + size
            bands.append(bias_of(slice(start, stop), slice(max(start - reach, 0), stop)))
    return Visibility(bands=bands)


def position_ids_of(doc_lens: Tensor | np.ndarray, input_ids: Tensor) -> Tensor:
    """Each token's place in its document."""
    lengths = _whole_rows(doc_lens, input_ids.shape[1]).flatten()
    positions = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    return to_device(positions, input_ids.device).view(input_ids.shape)


def real_tokens_of(config: ModelConfig, input_ids: Tensor, mask: Tensor | None) -> Tensor:
    """False at padding, by `mask` if there is one. Where the EOS pads too, the padding is each one
    that follows another."""
    if mask is not None:
        return mask.bool()
    real = input_ids != config.pad_token_id
    if config.pad_token_id == config.eos_token_id:
        return real | torch.cat([torch.ones_like(real[:, :1]), real[:, :-1]], dim=1)
    return real


def _whole_rows(doc_lens: Tensor | np.ndarray, length: int) -> np.ndarray:
    """Make any padding after a row's last document a document of its own."""
    given = doc_lens.cpu().numpy() if isinstance(doc_lens, Tensor) else doc_lens
    given = given.astype(np.int64)
    lengths = np.column_stack([given, length - given.sum(axis=1)])
    if (lengths < 0).any():
        raise DataError(
            f"A row of doc_lens is negative or adds up to more than its {length} tokens. "
            "Check the dataset that made it."
        )
    return lengths


def _boundaries(lengths: np.ndarray, device: torch.device) -> Tensor:
    boundaries = boundaries_of(lengths[lengths > 0], device)
    # The number of documents varies, and must not make a compiled block compile again.
    torch._dynamo.maybe_mark_dynamic(boundaries, 0)
    return boundaries


def boundaries_of(lengths: np.ndarray, device: torch.device) -> Tensor:
    """Where each of these documents starts, and the last one's end, as flash kernels take them."""
    return to_device(np.concatenate([[0], lengths.cumsum()]).astype(np.int32), device)
