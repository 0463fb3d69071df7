"""Calls the function that `model.custom` names, and takes the values out of what it returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from olmo_resume.config import ModelConfig, TrainConfig
from olmo_resume.config.editable import editable_copy
from olmo_resume.config.imports import call, import_name
from olmo_resume.distributed import randomness
from olmo_resume.errors import ConfigError, UserError
from olmo_resume.model.custom import origins
from olmo_resume.model.custom.deferred import Recording, made_of
from olmo_resume.model.custom.operations import Rows
from olmo_resume.model.init import initial_rows
from olmo_resume.model.transformer import Transformer

_building: list[TrainConfig] = []


class _AuthorsConfig(TrainConfig):
    """The whole config, on which `d_model` also stands for `model.d_model`, and so on."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("model"), name)  # A copy in the making has none yet.

    def __setattr__(self, name: str, value: Any) -> None:
        of_the_model = (
            name not in TrainConfig.__annotations__ and name in ModelConfig.__annotations__
        )
        object.__setattr__(self.model if of_the_model else self, name, value)


def build_transformer(config: TrainConfig | ModelConfig) -> Transformer:
    """The built-in model of a config or of its `model` section, with its initial values.

    A section takes the rest, such as the seed, from the run that is being built, if there is one.
    """
    if isinstance(config, ModelConfig):
        config = replace(_building[-1] if _building else TrainConfig(), model=config)
    if not isinstance(config, TrainConfig):
        raise UserError(
            f"build_transformer takes a config or its model section, and got a "
            f"{type(config).__name__}. Pass on the first argument of the function that "
            "model.custom names."
        )
    with torch.device("meta"):
        model = Transformer(config.model, activation_checkpointing=config.activation_checkpointing)
    for name, empty in list(model.named_parameters()):
        rows = partial(initial_rows, config.model, config.seed, name, empty.shape)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, nn.Parameter(made_of(rows, empty.shape)))
    origins.mark(model)
    return model


def build_custom(config: TrainConfig) -> tuple[nn.Module, dict[str, Rows]]:
    """The model, with its parameters on the meta device, and each one's initial values."""
    entry = config.model.custom
    assert entry is not None
    import_name(entry.name, "model.custom.name")  # Only the first build would run its top level.
    own = _AuthorsConfig(**editable_copy(vars(config)))  # So that its edits do not pile up.
    with _repeatable(own):
        recording = Recording()
        with recording.running():
            model = call(entry, "model.custom", own)
        _check(model, entry.name)
        recording.fill(model.buffers())
        recording.fill_the_rest(model.parameters())
    rows = {name: recording.rows_of(each) for name, each in model.named_parameters()}
    empties = {each: _empty_like(each) for each in model.parameters()}
    buffers = {each: each.detach().contiguous() for each in model.buffers()}
    for old, new in buffers.items():
        vars(new).update(vars(old))  # Its origin.
    for module in model.modules():
        module._parameters.update({n: empties.get(p) for n, p in module._parameters.items()})  # type: ignore[arg-type]
        module._buffers.update({n: buffers.get(b) for n, b in module._buffers.items()})  # type: ignore[arg-type]
    return model, rows


@contextmanager
def _repeatable(config: TrainConfig) -> Iterator[None]:
    """Every rank of every job builds the same model."""
    host = torch.device("cpu")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    _building.append(config)
    try:
        with randomness.undisturbed(host):
            randomness.seed_rank(host, "model", config.seed)
            yield
    finally:
        _building.pop()
        torch.set_num_threads(threads)


def _check(model: object, name: str) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"model.custom: {name} returned {type(model).__name__}. Return a torch.nn.Module."
        )
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, nn.UninitializedParameter) or tensor.is_meta:
            raise ConfigError(
                f"model.custom: {key} has no values. Have {name} build the model as for one CPU, "
                "with no meta device or lazy module: its large tensors take no memory there."
            )
        if isinstance(tensor, nn.Parameter) and not tensor.is_floating_point():
            raise ConfigError(
                f"model.custom: the parameter {key} is {tensor.dtype}. Make it a buffer."
            )
    if not any(True for _ in model.parameters()):
        raise ConfigError(f"model.custom: the model of {name} has no parameters. Give it some.")


def _empty_like(parameter: nn.Parameter) -> nn.Parameter:
    """In fp32, as master weights are, and of one dimension or more, as FSDP2 needs."""
    values = torch.empty(parameter.shape or (1,), dtype=torch.float32, device="meta")
    empty = nn.Parameter(values, parameter.requires_grad)
    vars(empty).update(vars(parameter))  # Its origin, and any mark of its author's.
    return empty
