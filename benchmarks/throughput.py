"""Training speed and peak memory, beside ai2-olmo, ai2-olmo-core, transformers and bare FSDP2.

The trainers of a comparison all stay alive and take turns, so that a slow minute on the machine
slows them all. docs/performance.md has the method.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.peers.contender import ROOT, Contender
from benchmarks.peers.workload import WORKLOADS, Workload

# Each trainer's script, and its settings beyond the common config.
TRAINERS = {
    "portable": ("ours", ["--fused_loss=true"]),
    "off": ("ours", ["--fused_loss=true", "--determinism=off"]),
    "plain-loss": ("ours", ["--fused_loss=false"]),
    "float8": ("ours", ["--fused_loss=true", "--float8.recipe=tensorwise"]),
    "bare": ("bare", ["--fused_loss=true"]),
    "classic": ("classic", []),
    "core": ("core", []),
    "transformers": ("olmoe", []),
    "merged": ("merged", ["--fused_loss=true", "--determinism=off"]),
}
SPEED_TARGETS = {"classic": 1.15, "core": 1.0, "bare": 1.0, "off": 0.95, "float8": 1.2}
SPEED_TARGETS |= {"transformers": 1.2, "merged": 0.9}
_ONLY_WITH_EXPERTS = ("transformers", "merged")
_ONLY_WITHOUT = ("classic", "bare", "hybrid", "loss")
CASES = (*SPEED_TARGETS, "hybrid", "resume", "loss")
# What the trainer sets for itself. Here its script imports torch first, which may be too late.
_OUR_ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": 32 << 20,
    "MALLOC_TRIM_THRESHOLD_": 1 << 30,
    "THP_MEM_ALLOC_ENABLE": 1,
}
_DESCRIBE = """
import json, torch
from olmo_resume.distributed.determinism import describe_environment
gpus = torch.cuda.device_count()
print(json.dumps(describe_environment(torch.device("cuda" if gpus else "cpu")) | {"gpus": gpus}))
"""


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path, gpus: int) -> None:
        self.options, self.scratch, self.on_gpu = options, scratch, gpus > 0
        self.workload = WORKLOADS[options.workload or ("7b-width" if gpus else "olmo-20m")]
        self.ranks = options.ranks or min(gpus or 2, 2)
        self.steps_per_turn = 5 if gpus else 1

    def start(self, name: str, trainer: str, work: Workload, ranks: int, *more: str) -> Contender:
        options, (script, settings) = self.options, TRAINERS[trainer]
        config = self.scratch / f"{name}.yaml"
        work.write(config, ranks, self.on_gpu)
        arguments = [str(config), *settings, *more]
        if script in ("ours", "merged"):
            arguments.append(f"--threads={options.threads}")
        environment = {"OMP_NUM_THREADS": options.threads, "MKL_NUM_THREADS": options.threads}
        if options.tune_peers or script in ("ours", "merged", "bare", "olmoe"):
            environment |= _OUR_ALLOCATOR
        python = options.classic_python if script == "classic" else sys.executable
        return Contender(script, arguments, self.scratch / name, ranks, environment, python)

    def race(self, peers: list[str], ranks: int, *more: str) -> list[dict]:
        """Time `portable` and each peer in turns, and compare them round by round."""
        names, options = ["portable", *peers], self.options
        turns: dict[str, list[dict]] = {name: [] for name in names}
        settings = options.set if options.eager else ["--compile={}", *options.set]
        settings, label = [*settings, *more], "hybrid, " if more else ""
        if "float8" in peers:
            settings.append("--precision=amp_bf16")
        targets = SPEED_TARGETS | ({"bare": 0.95} if self.on_gpu or more else {})
        if self.workload.window:
            targets["core"] = 1.05
        with ExitStack() as stack:
            running = {}
            for name in names:
                started = self.start(
                    f"{name}-{peers[0]}{ranks}", name, self.workload, ranks, *settings
                )
                running[name] = stack.enter_context(closing(started))
            ready = {name: contender.report() for name, contender in running.items()}
            if len({(report["parameters"], report["threads"]) for report in ready.values()}) > 1:
                raise SystemExit(f"The trainers differ in parameters or threads: {ready}")
            for contender in running.values():  # They compile at the same time.
                contender.grant(1)
            for contender in running.values():
                contender.report()
            for index in range(-options.warmup, options.rounds):
                first = index % len(names)  # Nobody always runs after the same neighbour's idling.
                for name in names[first:] + names[:first]:
                    running[name].grant(self.steps_per_turn)
                    report = running[name].report()
                    if index >= 0:
                        turns[name].append(report)
        tokens = self.workload.tokens_per_step(ranks) * self.steps_per_turn
        rates = {name: [tokens / turn[options.clock] for turn in turns[name]] for name in names}
        rows = []
        for peer in peers:
            ours, theirs = (peer, "portable") if peer == "float8" else ("portable", peer)
            name = f"tokens/s, {ranks} rank(s): {label}{ours} / {theirs}"
            facts = {"at_least": targets[peer], "parameters": ready[peer]["parameters"]}
            rows.append(row(name, rates[ours], rates[theirs]) | facts)
        if "off" in peers:
            peaks = ([megabytes(turns[name][-1])] for name in ("portable", "off"))
            rows.append(row("peak MB: portable / off", *peaks) | {"at_most": 1.15})
        return rows

    def hybrid(self) -> dict:
        """Two replicas of two ranks, with one reduce group each, beside stock HSDP."""
        settings = [
            "--fsdp.sharding_strategy=HYBRID_SHARD",
            "--fsdp.hybrid_sharding_num_model_replicas=2",
            f"--reduce_group_size={2 * self.workload.microbatches_per_rank}",
        ]
        return self.race(["bare"], 4, *settings)[0]

    def peak(self, name: str, trainer: str, work: Workload, ranks: int, *more: str) -> list[float]:
        """The highest rank's peak over a whole run, its final checkpoint included."""
        with closing(self.start(name, trainer, work, ranks, *more)) as contender:
            while not (report := contender.report())["finished"]:
                contender.grant(1)
        return [megabytes(report)]

    def resume(self) -> dict:
        # A small batch, so that activations do not hide what loading takes.
        work = replace(self.workload, microbatch=1, length=32)
        fresh = self.peak("fresh", "portable", work, self.ranks, "--stop_at=3")
        load = f"--load_path={self.scratch / 'fresh/run'}"
        resumed = self.peak("resumed", "portable", work, self.ranks, "--stop_at=6", load)
        return row("peak MB: resumed / fresh", resumed, fresh) | {"at_most": 1.05}

    def loss(self) -> dict:
        work = Workload(128, 2, 2, 100_352, 1024, 4, 1)
        if self.options.workload == "tiny":
            work = replace(work, width=8, length=256)
        fused = self.peak("fused", "portable", work, 1, "--stop_at=2")
        plain = self.peak("plain", "plain-loss", work, 1, "--stop_at=2")
        return row("peak MB, vocabulary 100,352: fused / plain", fused, plain) | {"at_most": 0.5}

    def run(self, cases: list[str]) -> list[dict]:
        rows = self.race(["classic"], 1) if "classic" in cases else []
        if peers := [name for name in SPEED_TARGETS if name in cases and name != "classic"]:
            rows += self.race(peers, self.ranks)
        rows += [getattr(self, case)() for case in ("hybrid", "resume", "loss") if case in cases]
        for found in rows:
            low, high = found.get("at_least", 0), found.get("at_most", float("inf"))
            found["met"] = low <= found["ratio"]["median"] <= high
        return rows


def megabytes(report: dict) -> float:
    return report["peak_bytes"] / 1e6


def row(name: str, ours: list[float], theirs: list[float]) -> dict:
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    samples = {"ours": ours, "theirs": theirs, "ratio": ratios}
    return {"name": name} | {
        key: {"median": statistics.median(values), "samples": values}
        for key, values in samples.items()
    }


def table(rows: list[dict]) -> str:
    def cell(figure: dict, form: str) -> str:
        median, samples = figure["median"], figure["samples"]
        spread = f" ({min(samples):{form}} to {max(samples):{form}})" if len(samples) > 1 else ""
        return f"{median:{form}}{spread}"

    lines = ["| Figure | Ours | Theirs | Ratio | Target | Met |", "|---|---|---|---|---|---|"]
    for found in rows:
        target = f">= {found['at_least']}" if "at_least" in found else f"<= {found['at_most']}"
        cells = [found["name"], cell(found["ours"], ",.0f"), cell(found["theirs"], ",.0f")]
        cells += [cell(found["ratio"], ".2f"), target, "yes" if found["met"] else "NO"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, help="default: all that suit, but `hybrid`, `float8`")
    add("--workload", choices=WORKLOADS, help="default: olmo-20m, or 7b-width on a GPU")
    add("--ranks", type=int, help="for all but `classic`, `hybrid` and `loss`; default: 2 or 1")
    add("--threads", type=int, default=1, help="for each rank of every trainer")
    # One round on a shared machine can be off by a fifth, and two targets turn on a twentieth.
    add("--rounds", type=int, default=20, help="timed turns for each trainer")
    add("--warmup", type=int, default=2, help="turns before those")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="for every timed trainer")
    add("--eager", action="store_true", help="compile none of the trainers")
    add("--tune-peers", action="store_true", help="give the peers our allocator settings too")
    add(
        "--clock",
        choices=("seconds", "cpu_seconds"),
        default="seconds",
        help="cpu_seconds suits a busy machine, but misses time spent waiting for other ranks",
    )
    add("--json", type=Path, metavar="FILE", help="also write every sample here")
    options = parser.parse_args()
    if min(options.rounds, options.threads, options.ranks or 1) < 1 or options.warmup < 0:
        parser.error("--rounds, --threads and --ranks must be at least 1, and --warmup at least 0")
    classic = os.environ.get("OLMO_CLASSIC_PYTHON", ROOT / ".venv-classic/bin/python")
    options.classic_python = os.path.abspath(classic)
    missing = {}
    if not os.path.exists(classic):
        missing["classic"] = (
            f"ai2-olmo is not at {classic}. Run `scripts/classic_env.sh .venv-classic`, "
            "or set OLMO_CLASSIC_PYTHON."
        )
    if options.workload and WORKLOADS[options.workload].window:
        missing["classic"] = "ai2-olmo has no sliding windows."
    if not find_spec("olmo_core"):
        missing["core"] = "`pip install ai2-olmo-core` installs its peer."
    if "float8" in (options.cases or ()) and not find_spec("torchao"):
        missing["float8"] = "`pip install torchao` installs what it needs."
    has_experts = options.workload and WORKLOADS[options.workload].experts
    unsuited = _ONLY_WITHOUT if has_experts else _ONLY_WITH_EXPERTS
    if wrong := [case for case in options.cases or () if case in unsuited]:
        kind = "without experts" if has_experts else "with experts, such as olmoe"
        parser.error(f"The case `{wrong[0]}` needs a --workload {kind}.")
    if not find_spec("transformers"):
        missing["transformers"] = "`pip install transformers` installs its peer."
    missing = {case: advice for case, advice in missing.items() if case not in unsuited}
    for case, advice in missing.items():
        if options.cases is None:
            print(f"The case `{case}` is left out. {advice}")
        elif case in options.cases:
            parser.error(f"The case `{case}` cannot run. {advice}")
    left_out = {*missing, *unsuited, "hybrid", "float8"}
    options.cases = options.cases or [case for case in CASES if case not in left_out]
    return options


def main() -> None:
    options = parse_options()
    # Asked of a child: ranks would inherit this process's peak memory if it imported torch.
    machine = json.loads(subprocess.check_output([sys.executable, "-c", _DESCRIBE]))
    with tempfile.TemporaryDirectory(prefix="throughput-") as scratch:
        bench = Bench(options, Path(scratch), machine["gpus"])
        print(f"{machine['device']}, torch {machine['torch']}, {bench.workload}\n", flush=True)
        rows = bench.run(options.cases)
    print(table(rows))
    if options.json:
        result = {"machine": machine, "workload": asdict(bench.workload), "rows": rows}
        options.json.write_text(json.dumps(result | {"arguments": sys.argv[1:]}, indent=2))


if __name__ == "__main__":
    main()
