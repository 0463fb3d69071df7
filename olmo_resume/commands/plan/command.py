"""`olmo-resume plan`."""

import argparse
from collections.abc import Iterator
from typing import Any

from olmo_resume.commands.common import as_size, local_path, positive, show_result
from olmo_resume.config.consent import FLAG, require_consent_to_load
from olmo_resume.errors import UserError

HELP = "check a config, and show its parameters, steps, learning rates and sizes"
EXAMPLE = "olmo-resume plan olmo2-7b.yaml --ranks 64 --max_duration=2e12T"
TAKES_OVERRIDES = True

_UNKNOWN = "depends on the size of the data (see --instances)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", type=local_path, help="a YAML config")
    add(
        "--ranks",
        metavar="N",
        type=positive,
        help="also run a step on fake tensors as one of N ranks, and count its memory and traffic",
    )
    add(
        "--device",
        metavar="NAME",
        help="also choose the layout for this device: a100, h100, mi300x, or its memory, as 80GB",
    )
    add("--nodes", metavar="N", type=positive, help="the nodes that --device chooses for")
    add("--ranks-per-node", metavar="N", type=positive, default=8, help="default: 8")
    add("--instances", metavar="N", type=positive, help="the data's size, if it is not local")
    add(FLAG, action="store_true", help="trust a CONFIG that lies in a run's folder")
    add("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.plan.summary import plan

    if bool(args.device) != bool(args.nodes):
        raise UserError("To choose a layout, give both: --device a100 --nodes 8.")
    if not args.import_code:
        require_consent_to_load(args.config, args.overrides, trains=False)
    cluster = {"device": args.device, "nodes": args.nodes, "ranks_per_node": args.ranks_per_node}
    result = plan(args.config, args.overrides, args.ranks, args.instances, **cluster)
    show_result(result, _table(result), json=args.json)
    return 0


def _table(result: dict[str, Any]) -> Iterator[str]:
    rows = list(_rows(result))
    width = max(len(name) for name, _ in rows)
    yield from (f"{name:{width}}  {value}".rstrip() for name, value in rows)
    if result["layout"]:
        yield from _layouts(result["layout"])
    for note in result["notes"]:
        yield from ("", note)


def _layouts(layout: dict[str, Any]) -> Iterator[str]:
    budget, shown = as_size(layout["budget_bytes"]), []
    if layout["fewest_bytes"] is None:
        yield from ("", f"No layout fits in {budget} a rank. Add nodes, or set fused_loss.")
        return
    for key, title in (
        ("least_recomputation", f"The best that fits in {budget} a rank"),
        ("fewest_bytes", "Sends less between nodes but recomputes more, for a slow network"),
        ("same_bits", "Keeps the bits of a run that has begun"),
    ):
        if (choice := layout[key]) is None:
            yield from ("", "No layout that fits keeps this config's bits.")
        elif choice not in shown:
            shown.append(choice)
            yield from _choice(title, choice)


def _choice(title: str, choice: dict[str, Any]) -> Iterator[str]:
    flags, figures = choice["overrides"], choice["per_rank"]
    yield from ("", f"{title}:")
    yield f"  {' '.join(each['flag'] for each in flags) or '(the config as it is)'}"
    if changing := [each["flag"] for each in flags if each["changes_bits"]]:
        yield f"  These change the bits: {' '.join(changing)}"
    yield (
        f"  Calculated for one rank, not measured: a peak of {as_size(figures['peak_bytes'])}, and "
        f"{as_size(figures['bytes_sent'])} sent a step, "
        f"{as_size(figures['bytes_sent_between_nodes'])} of it between nodes."
    )


def _rows(result: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Parameters", f"{result['parameters']:,}"
    if result["active_parameters"] != result["parameters"]:
        yield "  active", f"{result['active_parameters']:,} for each token"
    data = f"{result['data_paths']:,} file(s)"
    if result["instances"] is not None:
        data += f", {result['instances']:,} instances, {result['steps_per_epoch']:,} steps an epoch"
    yield "Data", data
    if packs := result["packing"]:
        long = ", ".join(
            f"{packs[f'{fate}_documents']:,} {fate}" for fate in ("split", "cut", "dropped")
        )
        real = f"{packs['real_token_fraction']:.1%} real tokens"
        yield "  packed", f"{packs['documents']:,} documents ({long}), {real}"
    for name, source in result["sources"].items():
        size = "its passes need the sizes of all files, which a --dry_run reads"
        if source["passes"] is not None:
            size = f"{source['instances']:,} instances, {source['passes']:,.2f} passes by the end"
        yield f"  {name}", f"{source['share']:.1%} of the weight; {size}"
    batch = f"{result['global_batch']:,} instances, {result['tokens_per_step']:,} tokens"
    if result["microbatches"]:
        batch += f", in {result['microbatches']:,} microbatch(es)"
    yield "Batch", batch
    steps = result["max_steps"]
    yield "Steps", _UNKNOWN if steps is None else f"{steps:,} ({result['tokens']:,} tokens)"
    if result["stop_at"] is not None:
        yield "  stop_at", f"{result['stop_at']:,}"
    for stage in result["stages"]:
        shape = f"{stage['global_batch']:,} x {stage['sequence_length']:,} tokens a step"
        sets = f"; sets {', '.join(stage['sets'])}" if stage["sets"] else ""
        yield f"  stage {stage['stage']}", f"from step {stage['first_step']:,}, {shape}{sets}"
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
