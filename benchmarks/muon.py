"""Muon's speed beside a bare FSDP2 loop that makes the same update, and each rank's share of its
state. It takes the options of `benchmarks.throughput`, whose method it shares."""

import json
import math
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.throughput import _DESCRIBE, Bench, parse_options, row, table
from olmo_resume.checkpoint.manifest import read_manifest

_MUON = "--optimizer.name=muon", "--optimizer.adjust_lr_fn=match_rms_adamw"


def share_of_state(bench: Bench) -> dict:
    """What each rank saves is what it holds."""
    work, ranks = replace(bench.workload, microbatch=1, length=32), bench.ranks
    bench.peak("state", "portable", work, ranks, *_MUON, "--stop_at=1")
    manifest, held = read_manifest(str(bench.scratch / "state/run/step1")), [0.0] * ranks
    for name, spec in manifest.specs.items():
        if name.startswith("momentum_buffer/"):
            for piece in manifest.pieces(name, 0, spec.shape[0]):
                held[piece.rank] += 4 * piece.rows * math.prod(spec.shape[1:]) / 1e3
    name = f"kB of Muon's state, {ranks} rank(s): the fullest / an equal share"
    return row(name, [max(held)], [sum(held) / ranks]) | {"at_most": 1.5}


def main() -> None:
    sys.argv += ["--cases", "bare"]
    options = parse_options()
    options.set = [*_MUON, *options.set]
    machine = json.loads(subprocess.check_output([sys.executable, "-c", _DESCRIBE]))
    with tempfile.TemporaryDirectory(prefix="muon-") as scratch:
        bench = Bench(options, Path(scratch), machine["gpus"])
        print(f"{machine['device']}, torch {machine['torch']}, {bench.workload}\n", flush=True)
        rows = [bench.race(["bare"], bench.ranks)[0] | {"at_least": 0.95}, share_of_state(bench)]
    for found in rows:
        low, high = found.get("at_least", 0), found.get("at_most", math.inf)
        found["met"] = low <= found["ratio"]["median"] <= high
    print(table(rows))
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=2))


if __name__ == "__main__":
    main()
