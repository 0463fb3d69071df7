"""What a parameter is for: a model says it, and the optimizer's settings act by it."""

from typing import Literal, NamedTuple


class Role(NamedTuple):
    """A `vector` is a norm's weight, a bias or the like. A `kernel` is a convolution's."""

    kind: Literal["matrix", "vector", "embedding", "head", "kernel"]
    split: tuple[int, ...] = ()  # The heights of the matrices that are fused in it.


def role_by_name(name: str) -> Role:
    """In the built-in model."""
    module, kind = ["", *name.split(".")][-2:]
    if kind == "bias" or module == "ln_f" or module.endswith("norm"):
        return Role("vector")
    if module in ("wte", "wpe"):
        return Role("embedding")
    return Role("head" if name == "transformer.ff_out.weight" else "matrix")
