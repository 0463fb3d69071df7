"""A trainer whose ranks each write down what they held and sent."""

import json
import os
import sys
from collections import Counter
from pathlib import Path

import torch.distributed as dist

from tests.trainer import faults


def watched(folder, killed_after, argv):
    from olmo_resume.engine.transformer import TransformerEngine
    from olmo_resume.model import block

    rank, sent, seen = int(os.environ["RANK"]), Counter(), {"logs": False}

    def count(name):
        collective = getattr(dist, name)

        def counting(*arguments, **options):
            groups = [a for a in (*arguments, *options.values()) if type(a) is dist.ProcessGroup]
            members = dist.get_process_group_ranks(groups[0] if groups else dist.group.WORLD)
            sent[" ".join(map(str, members))] += arguments[0].nbytes
            return collective(*arguments, **options)

        setattr(dist, name, counting)

    def note_open(event, arguments):
        if event == "open" and str(arguments[0]).endswith(("metrics.jsonl", "steps.jsonl")):
            seen["logs"] = True

    def note_shapes(engine, *_):
        seen["rows"] = len(engine.model.parameters["transformer.wte.weight"].local)
        Path(folder, f"{rank}.json").write_text(json.dumps(seen | {"sent": sent}))

    count("all_to_all_single")
    sys.addaudithook(note_open)
    faults.after(block.Block, "_mlp", lambda _, x: seen.update(positions=x.shape[1]))
    faults.after(block, "attend", lambda _, q, *__: seen.update(attended=q.shape[1:3]))
    faults.after(TransformerEngine, "update", note_shapes)
    return faults.killed_after(killed_after, argv)


def notes(folder, ranks):
    return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]
