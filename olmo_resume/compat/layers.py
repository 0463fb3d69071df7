"""Our layers as other libraries hold them: each listed, with Q, K, V and the gate apart."""

from collections.abc import Mapping

from olmo_resume.config import ModelConfig
from olmo_resume.model.sizes import parameter_shapes, qkv_widths

# By our name for a module, less its block's number: theirs, with `{}` for that number. A stack of
# experts is made of those of each `{expert}` in turn.
Names = Mapping[str, tuple[str, ...]]
Parts = dict[str, dict[str, tuple[int, ...]]]


def tensor_parts(model: ModelConfig, names: Names) -> Parts:
    """For each of our parameters, the names and shapes of the tensors that make up its rows."""
    parts = {}
    for ours, (rows, *rest) in parameter_shapes(model).items():
        _, *path, kind = ours.split(".")
        layer = path.pop(1) if len(path) > 1 else None
        experts = range(model.moe.experts if model.moe and "experts" in path else 1)
        theirs = [name.format(layer, expert=e) for e in experts for name in names[".".join(path)]]
        is_qkv = path[-1] == "att_proj" and len(theirs) > 1
        sizes = qkv_widths(model) if is_qkv else [rows // len(theirs)] * len(theirs)
        parts[ours] = {
            f"{name}.{kind}": (size, *rest) for name, size in zip(theirs, sizes, strict=True)
        }
    return parts


def window_pattern(windows: list[int | None]) -> list[int] | None:
    """The shortest `model.sliding_windows` that gives the layers these windows."""
    if not any(windows):
        return None
    sizes = [window or -1 for window in windows]
    return next(sizes[:n] for n in range(1, len(sizes) + 1) if sizes[n:] == sizes[:-n])
