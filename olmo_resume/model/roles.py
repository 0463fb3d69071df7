"""What each parameter of a model is for, as far as an optimizer cares."""

from torch import nn

from olmo_resume.config import ModelConfig
from olmo_resume.config.roles import Role, role_by_name
from olmo_resume.model.block import Block
from olmo_resume.model.experts.layer import Experts
from olmo_resume.model.transformer import Transformer


def roles_of(model: nn.Module, config: ModelConfig) -> dict[str, Role]:
    parameters, roles = dict(model.named_parameters()), {}
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    head = _head(model, config)
    splits = _splits(model, config)
    for name, parameter in parameters.items():
        module = model.get_submodule(name.rpartition(".")[0])
        if parameter.ndim < 2 or role_by_name(name).kind == "vector":
            roles[name] = Role("vector")
        elif id(parameter) in tables:
            roles[name] = Role("embedding")
        elif parameter is head:
            roles[name] = Role("head")
        elif isinstance(module, nn.modules.conv._ConvNd):
            roles[name] = Role("kernel")
        else:
            roles[name] = Role("matrix", splits.get(id(parameter), ()))
    return roles


def _head(model: nn.Module, config: ModelConfig) -> nn.Parameter | None:
    """The last matrix with a row for each token, unless the model says which it is."""
    everything = dict(model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        if found := getattr(module, "get_output_embeddings", lambda: None)():
            return found.weight
    for name in everything:
        if name.endswith("transformer.wte.weight"):
            return everything.get(name.removesuffix("wte.weight") + "ff_out.weight")
    heights = config.vocab_size, config.embedding_rows
    return next(
        (p for p in reversed(everything.values()) if p.ndim == 2 and len(p) in heights), None
    )


def _splits(model: nn.Module, config: ModelConfig) -> dict[int, tuple[int, ...]]:
    """Queries, keys and values share one weight, as do SwiGLU's gates and values."""
    found: dict[int, tuple[int, ...]] = {}
    for block in model.modules():
        if isinstance(block, Transformer):  # A fork may have built it from other settings.
            config = block.config
        if isinstance(block, Experts):
            found |= _splits_by_expert(block, config)
        if not isinstance(block, Block):
            continue
        gated = _halves(block.mlp_width, config)
        for name, heights in (("att_proj", tuple(block.widths)), ("ff_proj", gated)):
            # A fork may have wrapped the layer, or put one of another size in its place.
            for weight in getattr(block, name).parameters() if hasattr(block, name) else ():
                if weight.shape == (sum(heights), config.d_model):
                    found[id(weight)] = heights
    return found


def _splits_by_expert(experts: Experts, config: ModelConfig) -> dict[int, tuple[int, ...]]:
    """Each expert's matrices are its own. A fork may have parametrized the stacks."""
    up, down = experts.stacks
    heights = {up: _halves(up.shape[0], config) or up.shape[:1], down: down.shape[:1]}
    return {
        id(weight): of_one * experts.count
        for stack, of_one in heights.items()
        for weight in stack.parameters()
        if weight.shape == (experts.count * stack.shape[0], stack.shape[1])
    }


def _halves(width: int, config: ModelConfig) -> tuple[int, ...]:
    return (width // 2,) * 2 if config.activation_type == "swiglu" else ()
