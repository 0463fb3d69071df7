"""The parts of benchmarks.checkpoint that grow with the data and with the ranks."""

import gc
import json
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

import yaml

from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.background.commit import build_manifest, report_of
from olmo_resume.checkpoint.folder import publish
from olmo_resume.checkpoint.manifest import FileEntry, Head, decode, read_manifest
from olmo_resume.checkpoint.source import Description, TensorSpec
from olmo_resume.config import ModelConfig
from olmo_resume.launch.local import LocalJob
from olmo_resume.model.sizes import parameter_shapes
from olmo_resume.progress import Progress
from olmo_resume.runs import history

BATCH, LENGTH = 8, 16
SETTINGS = {
    "model": {
        **{"d_model": 32, "n_heads": 2, "n_layers": 2, "max_sequence_length": LENGTH},
        **{"vocab_size": 64, "embedding_size": 64, "eos_token_id": 62, "pad_token_id": 63},
    },
    "tokenizer": {"identifier": "bytes"},
    "global_train_batch_size": BATCH,
    "device_train_microbatch_size": 4,
    "precision": "fp32",
    "max_duration": 10**9,
    "try_load_latest_save": True,
    "no_pre_train_checkpoint": True,
    "stop_after": 1,
}


def _train(first_step: int, arguments: list[str]) -> int:
    """The real trainer. A new run begins as if `first_step` steps had been taken."""
    from olmo_resume.train import main
    from olmo_resume.trainer.job import Extension

    seen = first_step * BATCH

    class BeginLate(Extension):
        def after_load(self, job, *, fresh):
            if fresh:
                late = replace(
                    job.state.progress, step=first_step, position=seen, tokens=seen * LENGTH
                )
                job.state = job.state.at(late)

    return main(arguments, extensions=[BeginLate()])


def start(root: Path, ranks: int, instances: int, rounds: int) -> dict:
    """Time resumes from step 1, and from nine tenths through the epoch, in turns."""
    tokens, config = root / "tokens.npy", root / "config.yaml"
    with tokens.open("wb") as file:
        file.truncate(instances * LENGTH * 2)  # Sparse: every token is 0.
    config.write_text(yaml.safe_dump(SETTINGS | {"data": {"paths": [str(tokens)]}}))
    steps = {"early": 1, "late": instances * 9 // 10 // BATCH}

    def run(name: str) -> float:
        arguments, started = [str(config), f"--save_folder={root / name}"], time.time()
        if any(LocalJob(ranks, _train, steps[name] - 1, arguments, log=root / "log").wait()):
            sys.exit((root / "log").read_text())
        return history.last_row(root / name)["throughput/time"] - started

    def orders() -> list[tuple[Path, int]]:
        return [
            (path, path.stat().st_mtime_ns) for path in sorted(root.rglob("global_indices*.npy"))
        ]

    for name in steps:
        run(name)
    before = orders()
    assert len(before) == 2
    turns = [{name: run(name) for name in steps} for _ in range(2 * rounds + 1)]
    seconds = {f"{name}_seconds": statistics.median(turn[name] for turn in turns) for name in steps}
    return {**seconds, "late_step": steps["late"], "reshuffled": orders() != before}


def commit(root: Path, ranks: int) -> dict:
    """Synthetic: from the reports that so many ranks would send, to a durable manifest."""
    model = ModelConfig(
        **{"d_model": 4096, "n_heads": 32, "n_layers": 32, "mlp_hidden_size": 22016},
        **{"vocab_size": 100278, "embedding_size": 100352, "weight_tying": False, "rope": True},
        **{"layer_norm_type": "rms", "attention_layer_norm": True, "include_bias": False},
    )
    shapes = parameter_shapes(model)
    specs = {
        f"{group}/{name}": TensorSpec(shape, "float32")
        for group in ("model", "exp_avg", "exp_avg_sq")
        for name, shape in shapes.items()
    }
    file = FileEntry(12 * 7_300_000_000 // ranks, "0" * 16)
    heights = {spec.shape[0] for spec in specs.values()}
    one_of_each = {str(height): TensorSpec((height,), "float32") for height in heights}
    reports = []
    for rank in range(ranks):
        spans = {}
        for height in heights:
            rows = -(-height // ranks)
            first = min(rank * rows, height)
            spans[str(height)] = (first, min(rows, height - first))
        reports.append(json.dumps(report_of(file, one_of_each, spans)))  # As for all the tensors.
    head = Head("0" * 32, "run", ranks, time.time_ns(), False, False, ranks, 0)
    Path(layout.unpublished(str(root), head)).mkdir()

    gc.collect()
    started = time.perf_counter()
    about = Description(Progress(head.step), head.run_id)
    content = build_manifest(head, about, specs, [json.loads(r) for r in reports]).encode()
    folder = publish(root, decode(content, "").head, content)
    committed = time.perf_counter()
    read_manifest(str(folder))
    return {
        "ranks": ranks,
        "tensors": len(specs),
        "manifest_bytes": len(content),
        "report_bytes": len(reports[-1]),
        "commit_seconds": committed - started,
        "open_seconds": time.perf_counter() - committed,
    }
