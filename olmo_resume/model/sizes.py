"""The model's parameters and arithmetic, worked out from the config without torch."""

import math

from olmo_resume.config import ModelConfig

Shapes = dict[str, tuple[int, ...]]


def mlp_inner_width(config: ModelConfig, width: int | None = None) -> int:
    """Values that leave the activation, of `width` that enter. SwiGLU spends half on gates."""
    width = config.mlp_width if width is None else width
    return width // 2 if config.activation_type == "swiglu" else width


def plain_mlp_width(config: ModelConfig, layer: int) -> int:
    """Of the MLP that every token passes in this layer. Beside routed experts, the shared ones."""
    if (moe := config.moe) is None:
        return config.mlp_width
    if layer not in moe.dense_layers:
        return moe.shared_experts * config.mlp_width
    return moe.dense_hidden_size or (moe.top_k + moe.shared_experts) * config.mlp_width


def qkv_widths(config: ModelConfig) -> list[int]:
    return [heads * config.head_size for heads in (config.n_heads, *[config.kv_heads] * 2)]


def qk_norm_sizes(config: ModelConfig) -> list[int]:
    by_head = config.attention_layer_norm_by_head
    return [config.head_size] * 2 if by_head else qkv_widths(config)[:2]


def norms_have_bias(config: ModelConfig) -> bool:
    wanted = config.bias_for_layer_norm
    return config.include_bias if wanted is None else wanted


def learns_positions(config: ModelConfig) -> bool:
    return not (config.rope or config.alibi)


def parameter_shapes(config: ModelConfig) -> Shapes:
    """Every parameter's name and shape, in the order of `named_parameters()`."""
    width, widths = config.d_model, qkv_widths(config)
    shapes: Shapes = {}

    def add(name: str, shape: tuple[int, ...], bias: bool = False) -> None:
        shapes[f"transformer.{name}.weight"] = shape
        if bias:
            shapes[f"transformer.{name}.bias"] = shape[:1]

    def linear(name: str, outputs: int, inputs: int = width) -> None:
        add(name, (outputs, inputs), config.include_bias)

    def qkv(name: str, outputs: int) -> None:
        add(name, (outputs, width), config.include_bias or config.qkv_bias)

    def norm(name: str, size: int = width, affine: bool = config.layer_norm_with_affine) -> None:
        if affine:
            add(name, (size,), norms_have_bias(config))

    add("wte", (config.embedding_rows, width))
    if config.embedding_layer_norm:
        norm("emb_norm")
    if learns_positions(config):
        add("wpe", (config.max_sequence_length, width))
    for index in range(config.n_layers):
        block = f"blocks.{index}"
        if config.block_type == "llama":
            for letter, outputs in zip("qkv", widths, strict=True):
                qkv(f"{block}.{letter}_proj", outputs)
        else:
            qkv(f"{block}.att_proj", sum(widths))
        if config.attention_layer_norm:
            for letter, size in zip("qk", qk_norm_sizes(config), strict=True):
                norm(f"{block}.{letter}_norm", size, config.attention_layer_norm_with_affine)
        linear(f"{block}.attn_out", width, widths[0])
        norm(f"{block}.attn_norm")
        if mlp_width := plain_mlp_width(config, index):
            linear(f"{block}.ff_proj", mlp_width)
            linear(f"{block}.ff_out", width, mlp_inner_width(config, mlp_width))
        norm(f"{block}.ff_norm")
        if (moe := config.moe) and index not in moe.dense_layers:
            add(f"{block}.router", (moe.experts, width))
            add(f"{block}.experts.ff_proj", (moe.experts * config.mlp_width, width))
            add(f"{block}.experts.ff_out", (moe.experts * width, mlp_inner_width(config)))
    norm("ln_f")
    if not config.weight_tying:
        linear("ff_out", config.embedding_rows)
    return shapes


def buffer_shapes(config: ModelConfig) -> Shapes:
    """What a checkpoint holds of the model besides its parameters: each router's bias."""
    shape = (config.moe.experts,) if config.moe else ()
    return {f"transformer.blocks.{index}.router.bias": shape for index in config.expert_layers}


def parameter_count(config: ModelConfig) -> int:
    return sum(math.prod(shape) for shape in parameter_shapes(config).values())


def expert_parameter_count(config: ModelConfig) -> int:
    """Those of the routed experts."""
    each = config.d_model * (config.mlp_width + mlp_inner_width(config))
    return len(config.expert_layers) * config.moe.experts * each if config.moe else 0


def active_parameter_count(config: ModelConfig) -> int:
    """Less those of the experts that a token does not choose."""
    if (moe := config.moe) is None:
        return parameter_count(config)
    unchosen = expert_parameter_count(config) // moe.experts * (moe.experts - moe.top_k)
    return parameter_count(config) - unchosen


def flops_per_token(config: ModelConfig) -> int:
    """OLMo's estimate for one token's forward and backward pass, so that MFU figures compare."""
    total = active_parameter_count(config)
    table_rows = config.embedding_rows + config.max_sequence_length * learns_positions(config)
    # It counts twice the keys that a query sees on average: with no window, the whole length.
    length = config.max_sequence_length
    windows = (min(window or length, length) for window in config.windows)
    keys = sum(window * (2 * length - window) for window in windows) // length
    attention = 12 * qkv_widths(config)[0] * keys
    return 2 * (total - table_rows * config.d_model) + 4 * total + attention
