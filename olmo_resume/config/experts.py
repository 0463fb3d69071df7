"""Checks of `model.moe` and `expert_parallel` that span settings."""

from collections.abc import Iterator

from olmo_resume.config.fields import Conflict
from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.sections import ModelConfig, MoEConfig


def expert_conflicts(config: TrainConfig) -> Iterator[Conflict]:
    moe, degree = config.model.moe, config.expert_parallel
    if moe is not None:
        for names, problem in _moe_conflicts(moe, config.model):
            yield [f"model.moe.{name}" for name in names], problem
    if degree == 1:
        return
    if moe is None:
        yield ["expert_parallel"], "expert_parallel needs model.moe. Set that, or remove it."
    elif moe.experts % degree:
        yield (
            ["expert_parallel", "model.moe.experts"],
            f"expert_parallel ({degree}) must divide model.moe.experts ({moe.experts}). "
            f"Set it to {' or '.join(map(str, nearest_divisors(moe.experts, degree)))}.",
        )
    if config.distributed_strategy == "single":
        yield (
            ["expert_parallel", "distributed_strategy"],
            "expert_parallel needs several ranks, and distributed_strategy is single. "
            "Set that to fsdp, or expert_parallel to 1.",
        )


def nearest_divisors(number: int, wanted: int) -> list[int]:
    """The largest below `wanted`, and the smallest above it if there is one."""
    divisors = [each for each in range(1, number + 1) if number % each == 0]
    return [n for n in divisors if n < wanted][-1:] + [n for n in divisors if n > wanted][:1]


def _moe_conflicts(moe: MoEConfig, model: ModelConfig) -> Iterator[Conflict]:
    if moe.top_k > moe.experts:
        yield (
            ["top_k", "experts"],
            f"model.moe.top_k ({moe.top_k}) is above model.moe.experts ({moe.experts}). Lower it.",
        )
    if moe.top_k == 1 and moe.renormalize:
        yield (
            ["top_k", "renormalize"],
            "With model.moe.top_k: 1, renormalize makes every weight 1, so the router could not "
            "learn. Set renormalize to false, or raise top_k.",
        )
    if beyond := [layer for layer in moe.dense_layers if layer >= model.n_layers]:
        yield (
            ["dense_layers"],
            f"model.moe.dense_layers holds {beyond[0]}, and the layers are numbered from 0 to "
            f"{model.n_layers - 1}. Remove it.",
        )
    elif not model.expert_layers:
        yield (
            ["dense_layers"],
            "model.moe.dense_layers leaves no layer with experts. Shorten it, or remove model.moe.",
        )
    if moe.dense_hidden_size and not moe.dense_layers:
        yield (
            ["dense_hidden_size"],
            "model.moe.dense_hidden_size is for dense_layers, which is empty. Remove it.",
        )
    if model.activation_type == "swiglu" and (moe.dense_hidden_size or 0) % 2:
        yield (
            ["dense_hidden_size"],
            "swiglu halves model.moe.dense_hidden_size, so it must be even, not "
            f"{moe.dense_hidden_size}.",
        )
