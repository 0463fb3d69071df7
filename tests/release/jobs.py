"""Training jobs that any release can run, since they use nothing but its public interface.

As a script, this runs the jobs that its arguments name, in the working directory, with whichever
`olmo_resume` is on the path. Ranks are forked, so that torch is imported once for all of them.
"""

import gc
import multiprocessing
import os
import runpy
import socket
import sys
from multiprocessing.connection import wait

TRAIN = ("olmo_resume.train", "config.yaml", "--try_load_latest_save")
ROLLBACK = ("--data.paths=[spiky.npy]", "--spikes.action=rollback", "--save_interval=5")
UNSHARDED = ("--save_interval=null", "--save_interval_unsharded=3")
NODE_LOCAL = ("--save_folder=node{rank}", "--checkpoint.node_local=true")

# The arguments of a run, those that stop it early, and those that take it further.
STOPPED = {
    "sharded": (TRAIN, "--stop_at=3", "--stop_at=7"),
    "unsharded": ((*TRAIN, *UNSHARDED), "--stop_at=3", "--stop_at=7"),
    "rolled-back": ((*TRAIN, *ROLLBACK), "--stop_at=26", "--stop_at=36"),
    "node0": ((*TRAIN, *NODE_LOCAL), "--stop_at=3", "--stop_at=7"),
    "own": (("own_model.py", "own"), "5", "14"),
}
# Such a run is begun by the release's own code, when it is needed.
HYBRID = ("--fsdp.sharding_strategy=HYBRID_SHARD", "--fsdp.hybrid_sharding_num_model_replicas=2")
UNSTORED = {"hybrid": ((*TRAIN, *HYBRID, "--save_interval=5"), "--stop_at=3", "--stop_at=7")}
FRESH = {
    "fp32": ("--max_grad_norm=0.1", "--reduce_group_size=2", "--global_train_batch_size=10"),
    "bf16-mixed": ("--precision=amp_bf16", "--fsdp.precision=mixed", "--fused_loss"),
    "bf16-pure": ("--precision=amp_bf16", "--activation_checkpointing=whole_layer"),
    "lionw-gpt": (
        *("--optimizer.name=lionw", "--fused_loss", "--data.generate_attention_mask"),
        "--model={rope: false, norm_after: false, layer_norm_type: default, include_bias: true,"
        " weight_tying: true, activation_type: gelu, n_kv_heads: 1, init_fn: mitchell}",
    ),
}


def arguments_of(job):
    """`start:NAME` and `continue:NAME` are the halves of a stopped run. `fresh:NAME` is whole."""
    kind, name = job.split(":")
    if kind == "fresh":
        arguments = [*TRAIN, *FRESH[name], "--stop_at=4"]
    else:
        shared, start, further = (STOPPED | UNSTORED)[name]
        arguments = [*shared, start if kind == "start" else further]
    if arguments[0] == TRAIN[0]:
        arguments.insert(2, f"--save_folder={name}")
    return arguments


def run_rank(arguments, rank, ranks, port):
    private_disks = NODE_LOCAL[0] in arguments
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": rank, "WORLD_SIZE": ranks}
    place["GROUP_RANK"], place["LOCAL_RANK"] = (rank, 0) if private_disks else (0, rank)
    place["LOCAL_WORLD_SIZE"] = 1 if private_disks else ranks
    os.environ.update({name: str(value) for name, value in place.items()})
    socket.gethostname = lambda: "localhost"  # The folders that are committed name no machine.
    sys.argv = [argument.replace("{rank}", str(rank)) for argument in arguments]
    start = runpy.run_path if sys.argv[0].endswith(".py") else runpy.run_module
    start(sys.argv[0], run_name="__main__")


def run_job(job, ranks):
    run_ranks(arguments_of(job), ranks)


def run_ranks(arguments, ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job, fork = " ".join(arguments), multiprocessing.get_context("fork")
    ranks = 2 if NODE_LOCAL[0] in arguments else ranks
    running = [
        fork.Process(target=run_rank, args=(arguments, r, ranks, port)) for r in range(ranks)
    ]
    for process in running:
        process.start()
    try:
        while alive := [process.sentinel for process in running if process.exitcode is None]:
            assert wait(alive, 300), f"{job} hangs"
            assert not any(process.exitcode for process in running), f"{job} failed"
        assert not any(process.exitcode for process in running), f"{job} failed"
    finally:
        for process in running:
            process.kill()


if __name__ == "__main__":
    gc.disable()  # Collections would take a third of the imports' time, and copy the forks' pages.
    import torch._dynamo
    import torch._inductor.config  # noqa: F401

    from olmo_resume import ExactRun  # noqa: F401

    gc.freeze()
    gc.enable()
    for each in sys.argv[2:]:
        print(f"== {each}", flush=True)
        run_job(each, ranks=int(sys.argv[1]))
