"""`olmo-resume plan`."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from olmo_resume.cli.output import as_json, as_size

HELP = "check a config, and show its parameters, steps, learning rates and sizes"
EXAMPLE = "olmo-resume plan configs/olmo2-7b.yaml --ranks 64 --max_duration=2e12T"
TAKES_OVERRIDES = True

_UNKNOWN = "depends on the size of the data (see --instances)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", type=Path, help="a YAML config")
    parser.add_argument(
        "--ranks",
        metavar="N",
        type=_count,
        help="also run a step on fake tensors as one of N ranks, and count its memory and traffic",
    )
    parser.add_argument(
        "--instances",
        metavar="N",
        type=_count,
        help="sequences in the data, for when its files are not on this machine",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _count(text: str) -> int:
    if not (text.isascii() and text.replace("_", "").isdigit() and 0 < int(text) < 2**63):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def run(args: argparse.Namespace) -> int:
    from olmo_resume.tools.plan import plan_file

    result = plan_file(args.config, args.overrides, args.ranks, args.instances)
    if args.json:
        print(as_json(result))
        return 0
    rows = list(_rows(result))
    width = max(len(name) for name, _ in rows)
    for name, value in rows:
        print(f"{name:{width}}  {value}".rstrip())
    for note in result["notes"]:
        print(f"\n{note}")
    return 0


def _rows(result: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Parameters", f"{result['parameters']:,}"
    data = f"{result['data_paths']:,} file(s)"
    if result["instances"] is not None:
        data += f", {result['instances']:,} instances, {result['steps_per_epoch']:,} steps an epoch"
    yield "Data", data
    batch = f"{result['global_batch']:,} instances, {result['tokens_per_step']:,} tokens"
    if result["microbatches"]:
        batch += f", in {result['microbatches']:,} microbatch(es)"
    yield "Batch", batch
    steps = result["max_steps"]
    yield "Steps", _UNKNOWN if steps is None else f"{steps:,} ({result['tokens']:,} tokens)"
    if result["stop_at"] is not None:
        yield "  stop_at", f"{result['stop_at']:,}"
    yield "Learning rate", ""
    for step, rate in result["lr"].items():
        if steps is None or int(step) <= steps:
            yield f"  step {int(step):,}", _UNKNOWN if rate is None else f"{rate:.4g}"
    yield "Checkpoint", as_size(result["checkpoint_bytes"])
    yield "Memory, all ranks", "" if result["ranks"] else "(--ranks N adds activations)"
    yield from _figures(result["memory"])
    if result["per_rank"]:
        yield f"One rank of {result['ranks']:,}", ""
        yield from _figures(result["per_rank"])


def _figures(figures: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in figures.items():
        name = " ".join(word for word in key.split("_") if word != "bytes")
        yield f"  {name}", as_size(value) if "bytes" in key else str(value)
