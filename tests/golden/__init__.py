"""Numbers and checkpoints from `ai2-olmo` 0.6.0: tiny fp32 runs on two CPU ranks, with no dropout.

| Path | Holds |
|---|---|
| `runs/NAME/` | A config, made-up tokens, a row for each step, and one unsharded checkpoint |
| `checkpoints/` | Step 15 of the `olmo2` run, in each sharded format |
| `olmo_core.tar.xz` | Two runs of `ai2-olmo-core` 3.0.0, for `tests/olmo_core_runs` |
| `*.json` | Epoch orders, schedules, and the instance filter's verdicts |

This is the part of `../shared/olmo/golden` that is small enough to commit. `completed` writes the
files that follow from it.
"""

import base64
import pickle
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

# The runs and steps of the unsharded checkpoints that are here, and of the others.
HERE = [("gqa_alibi", 0), ("learned_pos", 0), ("llama_lion", 0), ("olmo2", 15)]
IN_SHARED = [("olmo1", 0), ("olmo1", 15), ("olmo2", 0)]
IN_SHARED += [("gqa_alibi", 12), ("learned_pos", 12), ("llama_lion", 15)]


def completed(folder):
    shutil.copytree(Path(__file__).parent, folder)
    for run, _ in HERE[:3]:
        add_first_state(folder / "runs" / run / "step0-unsharded", adam=run != "llama_lion")
    unsharded = folder / "runs/olmo2/step15-unsharded"
    as_safetensors(unsharded, folder / "checkpoints/safetensors/step15-unsharded")
    return folder


def add_first_state(checkpoint, adam):
    """Zero moments. Adam has counted one step, which OLMo takes as it reloads its first save."""
    state = {}
    for name, weight in torch.load(checkpoint / "model.pt").items():
        state[name] = {"exp_avg": torch.zeros_like(weight)}
        if adam:
            state[name] |= {"exp_avg_sq": torch.zeros_like(weight), "step": torch.tensor(1.0)}
    torch.save({"state": state, "param_groups": []}, checkpoint / "optim.pt")
    torch.save({"global_step": 0}, checkpoint / "train.pt")


def as_safetensors(checkpoint, target):
    """As OLMo flattens it: each key is a pickle of a path, and of whether the value is one too."""

    def flattened(value, path):
        if isinstance(value, dict):
            for key, item in value.items():
                yield from flattened(item, (*path, key))
            return
        if pickled := not isinstance(value, torch.Tensor):
            value = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        yield base64.urlsafe_b64encode(pickle.dumps((path, pickled))).decode(), value.clone()

    shutil.copytree(checkpoint, target)
    for file in (target / "model.pt", target / "optim.pt"):
        save_file(dict(flattened(torch.load(file), ())), file.with_suffix(".safetensors"))
        file.unlink()
