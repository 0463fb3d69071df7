"""OLMo-core's train module, trainer and callbacks, as our top-level settings."""

import math

from olmo_resume.compat.olmo_core.configs import Findings, Json, class_name, shown
from olmo_resume.progress import Progress

# Those that are followed, and those that change nothing that is computed.
MODULE_KEYS = (
    "rank_microbatch_size",
    "max_sequence_length",
    "optim",
    "scheduler",
    "max_grad_norm",
    "z_loss_multiplier",
    "autocast_precision",
    "compile_model",
    "ac_config",
    "float8_config",
    "dp_config",
    "tp_config",
    "cp_config",
    "pp_config",
    "label_ignore_index",
    "state_dict_save_opts",
    "state_dict_load_opts",
    "load_key_mapping",
)
TRAINER_KEYS = (
    "max_duration",
    "hard_stop",
    "steps_to_skip",
    "callbacks",
    "save_folder",
    "work_dir",
    "load_path",
    "load_strategy",
    "load_optim_state",
    "load_trainer_state",
    "checkpointer",
    "device",
    "save_overwrite",
    "cancel_check_interval",
    "metrics_collect_interval",
    "async_bookkeeping",
    "bookkeeping_soft_timeout",
    "no_checkpoints",
    "no_evals",
    "checkpoints_to_eval",
)
_ROUTINE = "ConfigSaver ConsoleLogger GarbageCollector GPUMemoryMonitor MonkeyPatcher SpeedMonitor"
_OBSERVERS = (
    "Beaker CheckpointReadyNotifier Comet DownstreamEvaluator Evaluator GAPMonitor HFConverter "
    "LMEvaluator ListCheckpointer MetricSaver ModelMerge NvidiaProfiler Profiler SlackNotifier "
    "StabilityMonitor TorchMemoryHistory WandB"
)
_SUFFIXES = {"steps": "", "tokens": "T", "epochs": "ep"}
_RECOMPUTED = {2: "one_in_two", 3: "one_in_three", 4: "one_in_four", 8: "one_in_eight"}


def step_settings(module: Json, findings: Findings) -> Json:
    _only(module, "train_module", MODULE_KEYS, findings)
    if module.get("label_ignore_index", -100) >= 0:
        key, instead = "train_module.label_ignore_index", "score that token too"
        findings.refuse(key, "is the id of a token", instead)
    parallel = module.get("dp_config") or {}
    dtypes = {
        "dp_config.param_dtype": parallel.get("param_dtype"),
        "autocast_precision": module.get("autocast_precision"),
    }
    low = {key: dtype for key, dtype in dtypes.items() if dtype not in (None, "float32")}
    for key, dtype in low.items():
        if dtype != "bfloat16":
            findings.refuse(f"train_module.{key}", f"is {dtype}", "compute in bfloat16")
    if parallel.get("reduce_dtype", "float32") != "float32":
        findings.notes.append(f"It added gradients in {parallel['reduce_dtype']}; we use float32.")
    layouts = [key for key in ("tp_config", "pp_config") if module.get(key)]
    if layouts := layouts + ["dp_config: hsdp"] * (parallel.get("name") == "hsdp"):
        findings.notes.append(
            f"Its layout ({', '.join(layouts)}) becomes plain FSDP, which computes the same."
        )
    multiplier = module.get("z_loss_multiplier")
    values: Json = {
        "max_grad_norm": module.get("max_grad_norm"),
        "loss_denominator": "targets",
        "softmax_auxiliary_loss": multiplier is not None,
        "auxiliary_loss_multiplier": multiplier or 1e-4,  # OLMo-core takes 0 for that too.
        "precision": "amp_bf16" if low else "fp32",
    }
    if low:
        values["fsdp"] = {"precision": "mixed" if "dp_config.param_dtype" in low else None}
    if module.get("compile_model"):
        values["compile"] = {}
    if recompute := module.get("ac_config"):
        interval = recompute.get("block_interval")
        kinds = {"full": "whole_layer", "selected_blocks": _RECOMPUTED.get(interval, "whole_layer")}
        values["activation_checkpointing"] = kinds.get(recompute.get("mode"), "fine_grained")
    return values


def context_parallel(module: Json, model: Json, findings: Findings) -> int:
    """Ours deals out the heads, so it may need a lower degree than one of OLMo-core's rings."""
    degree = (module.get("cp_config") or {}).get("degree", 1)
    ours = math.gcd(degree, model["n_heads"], model["max_sequence_length"])
    if ours != degree:
        findings.notes.append(
            f"Its cp_config has a degree of {degree}. context_parallel must divide the heads and "
            f"the length, so it is {ours}, which computes the same."
        )
    return ours


def data_parallel_ranks(module: Json, world_size: int) -> int:
    others = (module.get(f"{kind}_config") or {} for kind in ("tp", "cp", "pp"))
    return max(world_size // math.prod(each.get("degree", 1) for each in others), 1)


def ends(trainer: Json, now: Progress, batch_tokens: int, max_steps: int | None) -> dict[str, int]:
    """Where a schedule ends in each of its units, and the tokens seen by the last step."""
    value, unit = _duration(trainer)
    left = {"steps": value - now.step, "tokens": -((now.tokens - value) // batch_tokens)}
    steps = left.get(unit, (max_steps or now.step) - now.step)
    seen = now.tokens + max(steps, 0) * batch_tokens
    tokens = value if unit == "tokens" else seen
    return {"steps": now.step + steps, "tokens": tokens, "tokens_seen": seen}


def run_settings(trainer: Json, now: Progress, batch_tokens: int, findings: Findings) -> Json:
    _only(trainer, "trainer", TRAINER_KEYS, findings)
    value, unit = _duration(trainer)
    values: Json = {"max_duration": f"{value}{_SUFFIXES[unit]}" if unit != "steps" else value}
    if stop := trainer.get("hard_stop"):
        if stop["unit"] == "epochs" and stop["value"] > now.epoch:
            values["stop_at_epoch"] = int(stop["value"])
        elif (step := ends({"max_duration": stop}, now, batch_tokens, None)["steps"]) > now.step:
            values["stop_at"] = step
        else:
            findings.notes.append("It has reached its trainer.hard_stop, which is left out.")
    if any(each["stop"] > now.step + 1 for each in trainer.get("steps_to_skip") or ()):
        instead = "train on those batches, unless you list them in data.skip"
        findings.refuse("trainer.steps_to_skip", "has steps that are still to come", instead)
    observers = []
    for name, kind, callback in _callbacks(trainer):
        key = f"trainer.callbacks.{name}"
        if kind == "Checkpointer":
            values["save_interval"] = callback.get("save_interval")
            values["save_interval_ephemeral"] = callback.get("ephemeral_save_interval")
        elif kind == "SequenceLengthScheduler":
            if now.step < callback.get("warmup_steps", 2000):
                findings.refuse(key, "still shortens the sequences", "train at the full length")
        elif kind in _OBSERVERS.split():
            observers.append(name)
        elif kind not in ("BatchSizeScheduler", *_ROUTINE.split()):
            findings.refuse(key, f"is {shown(callback)}, which may alter training", "leave it out")
    if observers:
        findings.notes.append(
            f"These callbacks only watch, and are left out: {', '.join(observers)}."
        )
    return values


def scheduled_batch(trainer: Json, now: Progress, loader: Json, findings: Findings) -> int | None:
    """The batch size in tokens that a callback has put in force, if there is one."""
    for name, kind, callback in _callbacks(trainer):
        if kind != "BatchSizeScheduler" or not callback.get("schedule"):
            continue
        sizes, batches = callback["batch_sizes"], loader.get("batches_processed")
        reached = {"steps": now.step, "tokens": now.tokens, "epochs": now.epoch}
        due = sum(reached[at["unit"]] >= at["value"] for at in callback["schedule"])
        size = loader["tokens_processed"] // batches if batches else sizes[due - 1]
        if due < len(sizes) or size != sizes[-1]:
            instead = "keep today's batch size and rate, unless you add the changes as stages"
            findings.refuse(f"trainer.callbacks.{name}", "has batch sizes still to come", instead)
        return size
    return None


def _duration(trainer: Json) -> tuple[int, str]:
    duration = trainer.get("max_duration", {"value": 1, "unit": "epochs"})
    return int(duration["value"]), duration["unit"]


def _callbacks(trainer: Json) -> list[tuple[str, str, Json]]:
    """The name, the kind and the settings of each that is on. Only OLMo-core's own have a kind."""
    found = []
    for name, callback in (trainer.get("callbacks") or {}).items():
        own = str(callback.get("_CLASS_")).startswith("olmo_core.")
        kind = class_name(callback).removesuffix("Config").removesuffix("Callback") if own else ""
        if callback.get("enabled", True):
            found.append((name, kind, callback))
    return found


def _only(section: Json, key: str, known: tuple[str, ...], findings: Findings) -> None:
    for name, value in section.items():
        if name not in (*known, "_CLASS_", "type") and value not in (None, False):
            findings.refuse(f"{key}.{name}", f"is {shown(value)}", "leave it out")
