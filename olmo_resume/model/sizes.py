"""The model's parameters and arithmetic, worked out from the config without torch."""

import math

from olmo_resume.config import ModelConfig

Shapes = dict[str, tuple[int, ...]]


def mlp_inner_width(config: ModelConfig) -> int:
    """Values that leave the activation. SwiGLU spends half of its input on gates."""
    return config.mlp_width // 2 if config.activation_type == "swiglu" else config.mlp_width


def norms_have_bias(config: ModelConfig) -> bool:
    wanted = config.bias_for_layer_norm
    return config.include_bias if wanted is None else wanted


def learns_positions(config: ModelConfig) -> bool:
    return not (config.rope or config.alibi)


def parameter_shapes(config: ModelConfig) -> Shapes:
    """Every parameter's name and shape, in the order of `named_parameters()`."""
    width, kv_width = config.d_model, config.kv_heads * config.head_size
    shapes: Shapes = {}

    def add(name: str, shape: tuple[int, ...], bias: bool = False) -> None:
        shapes[f"transformer.{name}.weight"] = shape
        if bias:
            shapes[f"transformer.{name}.bias"] = shape[:1]

    def linear(name: str, outputs: int, inputs: int = width) -> None:
        add(name, (outputs, inputs), config.include_bias)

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
            linear(f"{block}.q_proj", width)
            linear(f"{block}.k_proj", kv_width)
            linear(f"{block}.v_proj", kv_width)
        else:
            linear(f"{block}.att_proj", width + 2 * kv_width)
        if config.attention_layer_norm:
            norm(f"{block}.q_norm", width, config.attention_layer_norm_with_affine)
            norm(f"{block}.k_norm", kv_width, config.attention_layer_norm_with_affine)
        linear(f"{block}.attn_out", width)
        norm(f"{block}.attn_norm")
        linear(f"{block}.ff_proj", config.mlp_width)
        linear(f"{block}.ff_out", width, mlp_inner_width(config))
        norm(f"{block}.ff_norm")
    norm("ln_f")
    if not config.weight_tying:
        linear("ff_out", config.embedding_rows)
    return shapes


def parameter_count(config: ModelConfig) -> int:
    return sum(math.prod(shape) for shape in parameter_shapes(config).values())


def flops_per_token(config: ModelConfig) -> int:
    """OLMo's estimate for one token's forward and backward pass, so that MFU figures compare."""
    total = parameter_count(config)
    table_rows = config.embedding_rows + config.max_sequence_length * learns_positions(config)
    attention = 12 * config.n_layers * config.d_model * config.max_sequence_length
    return 2 * (total - table_rows * config.d_model) + 4 * total + attention
