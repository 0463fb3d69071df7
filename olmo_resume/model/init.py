"""Initial values as a function of the seed, the parameter's name and the row, never the rank."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from olmo_resume.config import ModelConfig
from olmo_resume.errors import ConfigError

# Values drawn from one key. Changing this changes the first weights of every run.
_VALUES_PER_KEY = 1 << 18
_NEW_ROWS_SPREAD = 0.01  # Of the old rows'. It tells new tokens apart, also in bf16.


def initial_rows(
    config: ModelConfig, seed: int, name: str, shape: Sequence[int], start: int, stop: int
) -> Tensor:
    """Rows `start` to `stop` of a parameter, in fp32 on the CPU, without making the others."""
    rows = torch.empty(stop - start, *shape[1:], dtype=torch.float32, device="cpu")
    if len(shape) == 1:
        return rows.fill_(0.0 if name.endswith(".bias") else 1.0)
    if not rows.numel():
        return rows
    std, cutoff = standard_deviation(config, name, shape), config.init_cutoff_factor
    if config.init_fn != "normal":
        cutoff = cutoff or 3.0
    rows_per_key = max(1, _VALUES_PER_KEY // math.prod(shape[1:]))
    for first in range(start - start % rows_per_key, stop, rows_per_key):
        last = min(first + rows_per_key, shape[0])
        drawn = _draw(f"{seed}/{name}/{first}", (last - first, *shape[1:]), cutoff)
        low = max(first, start)
        high = min(last, stop)
        torch.mul(drawn[low - first : high - first], std, out=rows[low - start : high - start])
    return rows


def rows_near(mean: Tensor, spread: Tensor, *, key: str, numbers: range) -> Tensor:
    """These rows for new tokens, in a table whose columns have this mean and mean deviation.

    At the mean, a token's logit is the mean logit, so it takes little from the others.
    """
    noise = torch.empty(len(numbers), *mean.shape, dtype=torch.float32, device="cpu")
    for place, number in enumerate(numbers):
        noise[place] = _draw(f"{key}/new token/{number}", tuple(mean.shape), None)
    return noise.mul_(spread.float() * _NEW_ROWS_SPREAD).add_(mean.float())


@torch.no_grad()
def initialize(model: nn.Module, config: ModelConfig, seed: int) -> None:
    """Give an unsharded model the values that a run with this seed starts from."""
    for name, parameter in model.named_parameters():
        parameter.copy_(initial_rows(config, seed, name, parameter.shape, 0, len(parameter)))
    for bias in model.buffers():  # The routers'.
        bias.zero_()


def standard_deviation(config: ModelConfig, name: str, shape: Sequence[int]) -> float:
    """The spread of a matrix's initial values, or a stack of matrices', before any truncation."""
    path = name.split(".")[1:-1]  # ["wte"], or ["blocks", "3", "attn_out"].
    ends_branch = path[:1] == ["blocks"] and path[-1] in ("attn_out", "ff_out")
    if path == ["wte"] and config.emb_init_std is not None:
        return config.emb_init_std
    if config.init_fn == "normal":
        return config.init_std
    if config.init_fn == "mitchell":
        return (2 * shape[-1] * (int(path[1]) + 1) if ends_branch else config.d_model) ** -0.5
    if config.init_fn != "full_megatron":
        raise ConfigError(
            f"model.init_fn: {config.init_fn} has no definition in OLMo. "
            "Use normal, mitchell or full_megatron."
        )
    if ends_branch:
        return config.init_std / math.sqrt(2 * config.n_layers)
    if path == ["ff_out"]:
        return config.d_model**-0.5
    scaled = path == ["wte"] and config.scale_emb_init
    return config.init_std * (math.sqrt(config.d_model) if scaled else 1.0)


def _draw(key: str, shape: tuple[int, ...], cutoff: float | None) -> Tensor:
    # torch's CPU generator keeps 32 bits of its seed, and a 7B model has 28,000 keys: two of them
    # would give the same rows in one run out of eleven. NumPy's takes the whole hash.
    entropy = int.from_bytes(hashlib.sha256(key.encode()).digest(), "little")
    generator = np.random.Generator(np.random.PCG64(entropy))
    if cutoff is None:
        return torch.from_numpy(generator.standard_normal(shape, dtype=np.float32))
    mass = math.erf(cutoff / math.sqrt(2))
    # Centring each value in its interval keeps it off -1, where erfinv is infinite.
    uniform = torch.from_numpy(generator.random(shape, dtype=np.float32)).sub_(0.5 - 2**-25)
    return uniform.mul_(2 * mass).erfinv_().mul_(math.sqrt(2)).clamp_(-cutoff, cutoff)
