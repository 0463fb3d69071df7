"""`olmo-resume inspect`."""

import argparse
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

from olmo_resume.commands.common import as_size, show_result
from olmo_resume.runs.history import in_words

HELP = "show what a checkpoint or a run holds; exits 1 if it finds damage"
EXAMPLE = """olmo-resume inspect runs/tiny
olmo-resume inspect runs/tiny/step100 --check"""

_MODEL_KEYS = ("d_model", "n_layers", "n_heads", "max_sequence_length", "vocab_size")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("location", metavar="CHECKPOINT_OR_RUN", help="a stepN folder, `latest`, a run, or a URL")
    add("--check", action="store_true", help="read and check every byte")
    add("--json", action="store_true", help="print everything, as JSON")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.inspect.describe import inspect

    result = inspect(args.location, check=args.check)
    describe = _run if result["kind"] == "run" else _checkpoint
    show_result(result, chain(describe(result), _verdict(result)), json=args.json)
    return 1 if result["damage"] else 0


def _pairs(values: Any, keys: tuple[str, ...] | None = None) -> str:
    items = values.items() if isinstance(values, dict) else ()
    shown = (item for item in items if isinstance(item[1], str | int | float))
    return ", ".join(f"{key} {value}" for key, value in shown if keys is None or key in keys)


def _checkpoint(found: dict[str, Any]) -> Iterator[str]:
    yield f"Checkpoint {found['location']}"
    if "tensors" not in found:
        return
    groups = Counter(name.partition("/")[0] for name in found["tensors"])
    rows = {"format": f"{found['format']} {found.get('format_version', '')}".strip()}
    if progress := found["progress"]:
        rows["step"] = f"{progress['step']:,}" + (" (ephemeral)" if found.get("ephemeral") else "")
        rows["tokens"] = f"{progress['tokens']:,}"
        rows["position"] = (
            f"epoch {progress['epoch']:,}, {progress['position']:,} instances consumed, "
            f"{progress['fast_forwarded']:,} batches skipped"
        )
    if "save_id" in found:
        rows["saved"] = f"{found['saved']} by {found['ranks']:,} rank(s)"
        rows["size"] = as_size(found["total_bytes"])
        rows["ids"] = f"run {found['run_id']}, save {found['save_id']}"
    rows |= {
        "parameters": f"{found['parameters']:,}",
        "model": _pairs(found["config"].get("model"), _MODEL_KEYS),
        "tensors": ", ".join(f"{count:,} {group}" for group, count in groups.items()),
        "data": _pairs(found["data"], ("instances", "fingerprint")),
        "environment": _pairs(found["environment"]),
        "digests": _pairs(found["parts"].get("digests")),
        "other state": ", ".join(found["parts"]),
    }
    yield from (f"  {name:<12} {value}" for name, value in rows.items() if value)
    yield from found.get("notes", ())


def _run(found: dict[str, Any]) -> Iterator[str]:
    yield f"Run {found['location']}"
    if status := found["status"]:
        reason = f": {status['reason']}" if status.get("reason") else ""
        yield f"  {status['state']} at step {status.get('step')}{reason}"
    yield f"{len(found['checkpoints']):,} checkpoint(s)" + (":" if found["checkpoints"] else ".")
    for row in found["checkpoints"]:
        parts = [f"  step {row['step']:>9,}"]
        if "saved" in row:
            size = as_size(row["total_bytes"])
            parts += [row["saved"], f"{size:>10}", f"{row['ranks']:,} rank(s)"]
        parts += ["ephemeral"] * row.get("ephemeral", False) + ["DAMAGED"] * bool(row["damage"])
        yield "  ".join([*parts, row.get("note", "")]).rstrip()
    if found["unsharded"]:
        yield "Unsharded saves: " + ", ".join(f"step {row['step']:,}" for row in found["unsharded"])
    if found["missing_steps"]:
        yield f"The rows of {in_words(found['missing_steps'])} are missing from the log."
    if found["set_aside"]:
        yield f"Set aside: {', '.join(found['set_aside'])}"


def _verdict(found: dict[str, Any]) -> Iterator[str]:
    yield from (f"DAMAGED: {problem}" for problem in found["damage"])
    checkpoints = found.get("checkpoints", [found])
    if any(one["damage"] and one.get("node_local") for one in checkpoints):
        yield "Each node saved to its own disk. Join the pieces with `olmo-resume gather`."
    if not found["damage"] and any("save_id" in one for one in checkpoints):
        yield (
            "Every byte matches its checksum."
            if found["checked"]
            else "Add --check to read it all."
        )
