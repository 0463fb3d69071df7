"""How a report's time and size grow with its rows, and whether every spike is still on the page.

The logs are written directly, with every key of a real row, an evaluator and a fork's metric.
The peer only reads the same logs with Python's `json`. Times are CPU seconds.
"""

import argparse
import base64
import json
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml

from olmo_resume.commands.report.page import write_report

SPIKES, EVAL_STEPS = 30, 1000  # The spikes last one step, and no event marks them.
_UNDRAWN = json.dumps(
    {
        **dict.fromkeys(("data/digest", "state/digest"), "5579ca5098f1fd2e"),
        **dict.fromkeys(("state/weights_digest", "state/optimizer_digest"), "6d31129f640b772a"),
        **dict.fromkeys(("data/epoch", "data/position", "data/batch", "data/batch_size"), 512),
        **dict.fromkeys(("data/masked_instances", "optim/skipped", "optim/updates"), 0),
        **dict.fromkeys(("data/real_token_fraction", "data/mean_document_length"), 1.0),
        **dict.fromkeys(("train/Perplexity", "optim/learning_rate_group1"), 13.598785689712946),
        **{
            f"throughput/{name}_seconds": 0.0014144 for name in ("data", "checkpoint", "evaluation")
        },
        **{f"throughput/device/{name}_per_second": 9.53549190 for name in ("tokens", "batches")},
        **{f"throughput/total_training_{name}": 3.43605165 for name in ("Gflops", "log_Gflops")},
        "optim/max_grad_norm": 1.0,
        "data/sources": {"data/part-00000.npy": 512},
        "System/Peak Memory (MB)": 421.572608,
    }
)[1:]


def write_run(folder: Path, number: int, steps: int) -> set[int]:
    """Returns the steps of its spikes, of which half come in close pairs."""
    random, step = np.random.default_rng(number), np.arange(1, steps + 1)
    rate, tokens = 1e-4 * (1 + number % 5), 2**21 * (1 + number // 5)
    trend = 2 + 0.02 * number + 8 * step**-0.35
    loss, spikes = random.normal(trend, 0.03), random.integers(steps // 10, steps - 5, SPIKES)
    spikes[: SPIKES // 4] = spikes[-(SPIKES // 4) :] + 3
    loss[spikes] += random.uniform(0.5, 2, SPIKES)
    seconds = random.normal(tokens / 1e6, 0.02, steps)
    columns = {
        "train/CrossEntropyLoss": loss,
        "train/ZLoss": random.normal(1e-3 * trend, 2e-5),
        "train/MyMetric": random.normal(1 / trend, 0.02),
        "optim/total_grad_norm": random.lognormal(np.log(trend / 8), 0.15),
        "optim/learning_rate_group0": rate * np.minimum(50 * step / steps, 1 - 0.9 * step / steps),
        "throughput/total_tokens": step * tokens,
        "throughput/tokens_per_second": tokens / seconds,
        "throughput/step_seconds": seconds,
        "throughput/time": 1.7e9 + seconds.cumsum(),
    }
    line = '{"step": %d, ' + "".join(f'"{key}": %.9g, ' for key in columns) + "%s%s\n"
    folder.mkdir(parents=True)
    with (folder / "metrics.jsonl").open("w") as file:
        for at, *values in zip(step.tolist(), *(c.tolist() for c in columns.values()), strict=True):
            score = "" if at % EVAL_STEPS else f'"eval/held/CrossEntropyLoss": {trend[at - 1]}, '
            file.write(line % (at, *values, score, _UNDRAWN))
    settings = {"optimizer": {"learning_rate": rate}, "global_train_batch_size": tokens // 4096}
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    return set((spikes + 1).tolist())


def steps_drawn(page: Path) -> list[set[int]]:
    """For each run, the steps whose loss the page holds."""
    (plots,) = re.findall(r'id="plots" type="application/json">(.*?)</script>', page.read_text())
    packed = (base64.b64decode(run["lines"]["ce"]["x"]) for run in json.loads(plots))
    return [set(np.frombuffer(each, "<i4").tolist()) for each in packed]


def measure(scratch: Path, runs: int, steps: int) -> str:
    folders, page = [scratch / f"run-{number}" for number in range(runs)], scratch / "report.html"
    spikes = [write_run(folder, number, steps) for number, folder in enumerate(folders)]
    began = time.process_time()
    write_report(folders, page)
    ours, began = time.process_time() - began, time.process_time()
    for folder in folders:
        with (folder / "metrics.jsonl").open() as file:
            for line in file:
                json.loads(line)
    peer = time.process_time() - began
    kept = sum(len(each & drawn) for each, drawn in zip(spikes, steps_drawn(page), strict=True))
    return (
        f"{runs} runs of {steps:,} steps: {ours:.1f} s, "
        f"{1e6 * ours / (runs * steps):.1f} us a row, "
        f"{ours / peer:.2f} of the peer's time; {page.stat().st_size / 1e6:.1f} MB; "
        f"{kept} of {sum(map(len, spikes))} spikes"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--steps", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--page", type=Path, help="keep the last page here")
    options = parser.parse_args()
    for steps in options.steps:
        with tempfile.TemporaryDirectory(prefix="report-") as scratch:
            print(measure(Path(scratch), options.runs, steps), flush=True)
            if options.page:
                options.page.write_bytes(Path(scratch, "report.html").read_bytes())


if __name__ == "__main__":
    main()
