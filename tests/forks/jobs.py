"""Flags for jobs with a user's model, and a way to run many of them in one launch."""

import json
from functools import partial

from tests.trainer.faults import main

HERE = "tests.forks.models"
SMALL = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TRANSFORMERS = {
    kind: {"name": "olmo_resume.from_transformers", "args": {"model_type": kind, **SMALL, **more}}
    for kind, more in {"llama": {"tie_word_embeddings": True}, "mixtral": {}}.items()
}


def flags(name, custom, *more):
    return [f"--save_folder={name}", f"--model.custom={json.dumps(custom)}", *more]


def each_in_turn(jobs, argv):
    for job in jobs:
        print(f"== {job[0]} ended with {main([*argv, *job])}", flush=True)
    return 0


def run_all(lab, jobs, ranks=1):
    """Several jobs in the same processes, which then import their libraries once."""
    return lab.resume("unused", work=partial(each_in_turn, jobs), ranks=ranks, folder=lab.folder)


def bigram(fault):
    return {"name": f"{HERE}.Bigram", "args": {"fault": fault}}
