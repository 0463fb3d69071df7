"""Which saved weights belong to which tensors of a model that has been altered since."""

from collections.abc import Iterable, Mapping

from torch import nn

_MARK = "_name_as_built"


def mark(model: nn.Module) -> None:
    """Have each tensor remember its name, which a wrapper around its module would change."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        setattr(tensor, _MARK, name)


def origins_in(model: nn.Module) -> dict[str, str]:
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: getattr(each, _MARK) for name, each in tensors if hasattr(each, _MARK)}


def match(
    names: Iterable[str], origins: Mapping[str, str], saved: Iterable[str], *, saved_as_built: bool
) -> dict[str, str]:
    """The saved name for each of `names` that has one.

    In weights that were `saved_as_built`, a parameter's first name counts before its present one:
    a new block that was put in front has the name of the one that it displaced.
    """
    present = {name: name for name in names}
    left = set(saved)
    found = dict[str, str]()
    for wanted in (origins, present) if saved_as_built else (present, origins):
        found |= {name: old for name, old in wanted.items() if old in left and name not in found}
        left -= set(found.values())
    return found
