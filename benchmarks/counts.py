"""Counts the launches and the device memory traffic of one rank's step, on fake CUDA tensors.

    python -m benchmarks.counts configs/olmo2-7b-tuned.yaml --ranks 64 [--key=value ...]

The step has one microbatch a rank. Blocks are not compiled, so their figures are the eager ones.
"""

from benchmarks import fake_cuda  # isort: skip

import argparse
import json
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from olmo_resume.commands.plan.rehearsal import fake_rank
from olmo_resume.config import TrainConfig, load_config
from olmo_resume.data.batch import Batch
from olmo_resume.data.loader import StepData
from olmo_resume.distributed import experts, randomness
from olmo_resume.distributed.determinism import choose_kernels
from olmo_resume.distributed.transfer import Fetch
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.model.experts import products
from olmo_resume.progress import Progress

# An operation belongs to the innermost of these files that is on the stack.
PARTS = {
    "distributed/sums/ordered.py": "ordered sums",
    "distributed/norms.py": "norm, update and digests",
    "distributed/digests.py": "norm, update and digests",
    "optim/optimizer.py": "norm, update and digests",
    "model/loss.py": "loss",
    "model/experts/layer.py": "experts, but for their products",
    "_fsdp_collectives.py": "FSDP's copies",
}
_FREE = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "detach", "resize")
_PRODUCTS = ("mm", "addmm", "add_product", "_grouped_mm")
_OVERWRITING = ("copy_", "zero_", "fill_", "zeros_like", "new_zeros")


def fused_cost(name: str, args: tuple) -> tuple[int, int]:
    """The launches and bytes of one of our operators, its uploads of tables included."""
    if name == "add_rows":
        total, rows, accumulate, *_ = args
        return 1, rows.nbytes + total.nbytes * (1 + accumulate)
    if name == "cross_entropy":
        return 1, args[0].nbytes * 3  # Two reads and a write.
    if name == "add_product":
        return 1, _bytes(args) + args[0].nbytes
    return 3, _bytes(args) + (_bytes(args[2]) if name == "adamw_update" else 0)


def _bytes(values: object) -> int:
    return sum(x.nbytes for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_cuda)


class Count(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches, self.bytes, self.communicators = Counter(), Counter(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(not issubclass(kind, FakeTensor) for kind in types):
            return NotImplemented  # A DTensor comes back as its shard.
        # A fake tensor has no values, so whatever would wait for the device raises here.
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if operator.namespace == "c10d":
            if not all(x.is_cuda for x in tree_leaves(args) if isinstance(x, torch.Tensor)):
                raise RuntimeError(f"NCCL would refuse the host tensor given to {name}")
            boxed = next(x for x in args if isinstance(x, torch.ScriptObject))
            self.communicators.add(torch.distributed.ProcessGroup.unbox(boxed).group_name)
            return result
        if operator.namespace == "olmo_resume":
            launches, size = fused_cost(name, args)
        elif operator.namespace in ("aten", "fsdp") and not operator.is_view:
            written = (kwargs or {}).get("out", args[0]) if result is None else result
            size = _bytes(args[name in _OVERWRITING :]) + _bytes(written)
            launches = size > 0 and not name.startswith(_FREE)
        else:
            return result
        part = "matrix products" if name in _PRODUCTS else _part()
        self.launches[part] += launches
        self.bytes[part] += size * bool(launches)
        return result


def _part() -> str:
    frame = sys._getframe()
    while frame := frame.f_back:
        for file, part in PARTS.items():
            if frame.f_code.co_filename.endswith(file):
                return part
    return "the rest"


class _Waits(Exception):
    """Where the step reads its sums. Fake ones have no values, so the update is begun by hand."""


def count_step(config: TrainConfig, ranks: int) -> dict:
    # Targets are counted on the host, from values that fake tensors lack.
    config = replace(config, compile=None, loss_denominator="tokens")
    size = config.device_train_microbatch_size
    choose_kernels(deterministic=config.determinism != "off")
    keyed = randomness.keyed

    def keyed_on_real_generators(*key):
        with unset_fake_temporarily(), keyed(*key):
            return torch.enable_grad()

    with (
        fake_cuda.an_a100(),
        fake_rank(tuple(rank // 8 for rank in range(ranks)), fake_cuda.DEVICE) as world,
        patch.object(randomness, "keyed", keyed_on_real_generators),
        patch.object(Fetch, "get", side_effect=_Waits),
        patch.object(experts, "counts_on_host", wraps=experts.counts_on_host) as waits,
        patch.object(products, "counts_on_host", waits),
    ):
        engine = TransformerEngine(config, world)
        engine.spec.use_kernels(
            engine.spec.kernel_checks(world.device, engine.plan.autocast or torch.float32)
        )
        batch = Batch.blank(size, config.model.max_sequence_length)
        data = StepData(Progress(), np.arange(size * ranks), {0: replace(batch)})
        with Count() as count:
            with suppress(_Waits):
                engine.measure(data, size, batch)
            gradients = engine.model.gradients()
            engine.update(gradients, dict.fromkeys(gradients, 0.5), 1e-3)
    parts = {p: {"launches": n, "bytes": count.bytes[p]} for p, n in sorted(count.launches.items())}
    attention, communicators = engine.plan.attention[0], len(count.communicators)
    found = {"attention": attention, "communicators": communicators, "waits": waits.call_count}
    return found | {"parts": parts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("config")
    parser.add_argument("--ranks", type=int, default=64, help="8 to a node")
    parser.add_argument("--json", action="store_true")
    options, overrides = parser.parse_known_args()
    found = count_step(load_config(options.config, overrides), options.ranks)
    if options.json:
        return print(json.dumps(found))
    print(f"Attention: {found['attention']}. Communicators: {found['communicators']}.")
    print(f"Waits for the device inside the passes: {found['waits']}.")
    for part, figures in found["parts"].items():
        print(f"{part:32}{figures['launches']:6} launches {figures['bytes'] / 1e9:8.1f} GB")


if __name__ == "__main__":
    main()
