"""The least memory that one microbatch's passes take on a rank, counted from the config.

It has only what no compiler can spare, so a run that is refused by this count cannot fit. For the
usual peak, `olmo-resume plan` runs the step itself on fake tensors.
"""

from dataclasses import dataclass

from olmo_resume.config import ModelConfig, TrainConfig
from olmo_resume.model.attention.kernels import mask_form
from olmo_resume.model.block import RECOMPUTES_BLOCK
from olmo_resume.model.sizes import mlp_inner_width, plain_mlp_width, qkv_widths

_BYTES_TO_BUILD_A_MASK = 9  # For each pair of positions: their distance, and whether it is seen.


@dataclass(frozen=True)
class LeastMemory:
    """In bytes."""

    activations: int
    masks: int  # And the scores, under a kernel that keeps them.

    @property
    def total(self) -> int:
        return self.activations + self.masks


def _hidden_values(model: ModelConfig, layer: int) -> int:
    """Those that a token has in this layer's MLPs, before the activation. Each expert that it
    chooses also keeps a copy of the token, and its result."""
    chosen = model.moe.top_k if model.moe and layer not in model.moe.dense_layers else 0
    return plain_mlp_width(model, layer) + chosen * (model.mlp_width + 2 * model.d_model)


def least_memory(
    config: TrainConfig, *, microbatch_size: int, attention: str, any_frozen: bool = False
) -> LeastMemory:
    model = config.model
    pieces = config.context_parallel
    length = config.model.max_sequence_length
    itemsize = 4 if config.precision in (None, "fp32") else 2
    strategy, width = config.activation_checkpointing, model.d_model
    queries, keys, values = qkv_widths(model)
    mlp_width = min(_hidden_values(model, index) for index in range(model.n_layers))
    in_a_block = 4 * width + 2 * queries + keys + values + mlp_width
    if strategy != "fine_grained" and not config.float8 and not model.moe:
        in_a_block += mlp_inner_width(model)

    layers = range(model.n_layers)
    kept = [index for index in layers if not RECOMPUTES_BLOCK[strategy](index)]
    for_a_token = max(len(kept), 1) * in_a_block + (model.n_layers - max(len(kept), 1)) * width
    if any_frozen:  # Blocks before the first parameter that trains keep nothing.
        kept, for_a_token = [], width + model.mlp_width * (not model.moe)
    if not config.fused_loss:
        for_a_token += model.embedding_rows
    activations = microbatch_size * length // pieces * for_a_token * itemsize

    def pairs(index: int) -> int:
        return length * min(model.window(index) or length, length)

    scores = 0
    if attention == "sdpa-math":
        holding = kept if strategy != "fine_grained" else []
        held = sum(map(pairs, holding)) or max(map(pairs, layers))
        scores = microbatch_size * model.n_heads // pieces * held * 4
    mask = building = 0
    by_instance = config.data.generate_attention_mask or (
        config.data.masks_documents and mask_form(attention) == "bias"
    )
    if by_instance or model.alibi:
        copies = (microbatch_size if by_instance else 1) * (model.n_heads if model.alibi else 1)
        mask = copies * max(map(pairs, layers)) * itemsize
        if any(pairs(index) == length**2 for index in layers):  # Bands are built one by one.
            building = (_BYTES_TO_BUILD_A_MASK + itemsize) * length**2
    if building > activations + scores:  # Masks are built before the first block runs.
        return LeastMemory(activations=0, masks=mask + building)
    return LeastMemory(activations=activations, masks=mask + scores)
