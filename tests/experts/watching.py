"""A trainer whose ranks each write down which experts they ran, and what they sent."""

import json
import math
import os
from collections import Counter
from pathlib import Path

import torch.distributed as dist

from tests.trainer import faults


def watched(folder, bad_batch, killed_after, argv):
    from olmo_resume.distributed import collectives
    from olmo_resume.engine.transformer import TransformerEngine
    from olmo_resume.model.experts.products import GroupedMLP

    seen = {"tokens": Counter(), "gathered": 0, "passes": []}
    all_to_all = dist.all_to_all_single

    def trading(received, sent, *splits, group=None, **options):
        if splits:  # Only tokens travel in uneven parts.
            seen["tokens"][str(dist.get_process_group_ranks(group))] += len(sent)
        return all_to_all(received, sent, *splits, group=group, **options)

    def note_pass(mlp, rows, up, down):
        if (held := [len(up), len(mlp.groups.sizes_by_microbatch)]) not in seen["passes"]:
            seen["passes"].append(held)

    def note_gather(whole, *_):
        seen["gathered"] = max(seen["gathered"], whole.numel())

    dist.all_to_all_single = trading
    faults.after(GroupedMLP, "forward", note_pass)
    faults.after(collectives, "all_gather", note_gather)
    path = Path(folder, f"{os.environ['RANK']}.json")
    faults.after(TransformerEngine, "update", lambda *_: path.write_text(json.dumps(seen)))
    faults.poison(bad_batch, math.nan)
    return faults.killed_after(killed_after, argv)


def notes(folder, ranks):
    return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]
