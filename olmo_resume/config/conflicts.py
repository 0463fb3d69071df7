"""Settings that are each valid, and cannot hold together."""

import math
import re
from collections.abc import Iterator

from olmo_resume.config.experts import expert_conflicts
from olmo_resume.config.fields import Conflict
from olmo_resume.config.optimizers import optimizer_conflicts
from olmo_resume.config.reading.origins import quoted
from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.sections import DataConfig, ModelConfig


def conflicts(config: TrainConfig) -> Iterator[Conflict]:
    for names, problem in _model_conflicts(config.model):
        yield [f"model.{name}" for name in names], problem
    for names, problem in optimizer_conflicts(config.optimizer):
        yield [f"optimizer.{name}" for name in names], problem
    yield from expert_conflicts(config)
    yield from _context_parallel_conflicts(config)
    yield from _precision_conflicts(config)
    yield from _data_conflicts(config.data, "data")
    yield from _evaluator_conflicts(config)
    yield from _schedule_conflicts(config)
    optimizer = config.optimizer
    if not optimizer.step_increment_bugfix and (optimizer.name != "adamw" or optimizer.custom):
        key = "optimizer.step_increment_bugfix"
        yield [key], f"{key}: false is only for adamw. Remove it."
    yield from _loss_group_conflicts(config)
    if config.checkpoint.replicas > 1 and not config.checkpoint.node_local:
        yield (
            ["checkpoint.replicas"],
            "checkpoint.replicas keeps copies on other nodes' own disks. "
            "Set checkpoint.node_local too, or remove it.",
        )


def _context_parallel_conflicts(config: TrainConfig) -> Iterator[Conflict]:
    for name in ("n_heads", "max_sequence_length"):
        if getattr(config.model, name) % config.context_parallel:
            both = math.gcd(config.model.n_heads, config.model.max_sequence_length)
            fits = ", ".join(str(n) for n in range(1, both + 1) if both % n == 0)
            yield (
                ["context_parallel", f"model.{name}"],
                f"context_parallel ({config.context_parallel}) must divide model.{name} "
                f"({getattr(config.model, name)}). Choose from {fits}.",
            )
    if config.context_parallel > 1 and config.distributed_strategy == "single":
        yield (
            ["context_parallel", "distributed_strategy"],
            "context_parallel needs several ranks, and distributed_strategy is single. "
            "Set that to fsdp, or context_parallel to 1.",
        )


def _precision_conflicts(config: TrainConfig) -> Iterator[Conflict]:
    if config.float8 and config.precision != "amp_bf16":
        yield (
            ["float8", "precision"],
            f"float8 needs precision: amp_bf16, and precision is {config.precision or 'not set'}. "
            "Set it to amp_bf16, or float8 to null.",
        )
    if config.precision == "amp_fp16" and (config.model.clip_qkv or 0) > 65_504:
        yield (
            ["model.clip_qkv", "precision"],
            "model.clip_qkv is above 65,504, the limit under amp_fp16. Lower it, or make it null.",
        )


def _evaluator_conflicts(config: TrainConfig) -> Iterator[Conflict]:
    for index, evaluator in enumerate(config.evaluators):
        key = f"evaluators.{index}.data"
        yield from _data_conflicts(evaluator.data, key)
        if evaluator.data.listed_sources:
            yield (
                [f"{key}.sources"],
                f"{key}.sources is only for training data. Use {key}.datasets.",
            )
        if evaluator.data.on_change != "refuse":
            yield [f"{key}.on_change"], f"{key}.on_change is only for training data. Remove it."
        if evaluator.data.skip:
            yield [f"{key}.skip"], f"{key}.skip is only for training data. Remove it."


def _schedule_conflicts(config: TrainConfig) -> Iterator[Conflict]:
    start, peak = config.scheduler.warmup_min_lr, config.optimizer.learning_rate
    if start is not None and start > peak and config.scheduler.name != "constant":
        yield (
            ["scheduler.warmup_min_lr", "optimizer.learning_rate"],
            f"scheduler.warmup_min_lr ({start}) is above optimizer.learning_rate ({peak}). "
            "Lower it: the warm-up rises from there to the peak.",
        )
    if config.scheduler.name == "wsd" and config.scheduler.t_decay is None:
        yield (
            ["scheduler.name"],
            "scheduler.name: wsd needs scheduler.t_decay, the decay's length. Give 0 for none.",
        )
    if config.scheduler.name == "olmo_core" and not config.scheduler.olmo_core:
        yield (
            ["scheduler.name"],
            "scheduler.name: olmo_core needs scheduler.olmo_core, with the schedule's `type`.",
        )


def _loss_group_conflicts(config: TrainConfig) -> Iterator[Conflict]:
    if config.loss_groups > 1 and not config.divides_by_targets:
        yield (
            ["loss_groups"],
            "loss_groups needs loss_denominator: targets. Set that, or remove it.",
        )
    if config.global_train_batch_size % config.loss_groups:
        yield (
            ["loss_groups", "global_train_batch_size"],
            f"loss_groups ({config.loss_groups}) must divide global_train_batch_size "
            f"({config.global_train_batch_size}). Set it to 1 for one mean over the whole batch.",
        )


def _model_conflicts(model: ModelConfig) -> Iterator[Conflict]:
    if model.head_dim is None and model.d_model % model.n_heads:
        yield (
            ["d_model", "n_heads"],
            f"model.d_model ({model.d_model}) must be a multiple of "
            f"model.n_heads ({model.n_heads}).",
        )
    implied = 1 if model.multi_query_attention else model.n_heads
    if model.multi_query_attention is not None and model.kv_heads != implied:
        yield (
            ["n_kv_heads", "multi_query_attention"],
            f"model.n_kv_heads is {model.kv_heads}, but model.multi_query_attention implies "
            f"{implied}. Remove model.multi_query_attention.",
        )
    if model.n_heads % model.kv_heads:
        yield (
            ["n_heads", "n_kv_heads"],
            f"model.n_heads ({model.n_heads}) must be a multiple of "
            f"model.n_kv_heads ({model.kv_heads}).",
        )
    for other in ("rope", "flash_attention"):
        if model.alibi and getattr(model, other):
            yield ["alibi", other], f"model.alibi excludes model.{other}. Turn one of them off."
    if model.rope and model.head_size % 2:
        yield (
            ["head_dim", "d_model", "n_heads", "rope"],
            "model.rope turns pairs of values, so the head size (model.head_dim, else "
            f"model.d_model / model.n_heads) must be even, not {model.head_size}.",
        )
    yield from _attention_conflicts(model)
    if model.activation_type == "swiglu" and model.mlp_width % 2:
        yield (
            ["mlp_hidden_size"] if model.mlp_hidden_size else ["mlp_ratio", "d_model"],
            "swiglu halves the MLP's width (model.mlp_hidden_size, else mlp_ratio * d_model), "
            f"so it must be even, not {model.mlp_width}.",
        )
    if model.embedding_rows < model.vocab_size:
        yield (
            ["vocab_size", "embedding_size"],
            f"model.embedding_size ({model.embedding_size}) is below model.vocab_size "
            f"({model.vocab_size}). Raise it, or set it to null.",
        )


def _attention_conflicts(model: ModelConfig) -> Iterator[Conflict]:
    if 0 in (model.sliding_windows or ()):
        yield ["sliding_windows"], "model.sliding_windows holds 0. Write -1 for full attention."
    for key, needed in (
        ("attention_layer_norm_by_head", "attention_layer_norm"),
        ("sliding_rope_theta", "sliding_windows"),
        ("sliding_rope_theta", "rope"),
        ("rope_scaling", "rope"),
    ):
        if getattr(model, key) and not getattr(model, needed):
            yield [key, needed], f"model.{key} needs model.{needed}, which is not set."
    if (scaling := model.rope_scaling) is None:
        return
    if scaling.full_attention_only and all(model.windows):
        yield (
            ["rope_scaling", "sliding_windows"],
            "model.rope_scaling scales no layer, since each has a window. "
            "Set its full_attention_only to false.",
        )
    bounds = {"yarn": ("beta_slow", "beta_fast"), "llama3": ("low_freq_factor", "high_freq_factor")}
    for name, (low, high) in bounds.items():
        given = [getattr(scaling, key) for key in (low, high)]
        if given[0] >= given[1]:
            yield ["rope_scaling"], f"model.rope_scaling.{low} must be below {high}."
        if name != scaling.name and given != [getattr(type(scaling), key) for key in (low, high)]:
            yield ["rope_scaling"], f"model.rope_scaling.{low} and {high} are only for {name}."
    if scaling.name == "yarn" and 1 in (model.rope_theta, model.sliding_rope_theta):
        yield ["rope_scaling", "rope_theta"], "YaRN needs a model.rope_theta above 1."


def _data_conflicts(data: DataConfig, key: str) -> Iterator[Conflict]:
    given = [f"{key}.{x}" for x in ("paths", "datasets", "custom_dataset") if getattr(data, x)]
    given += [f"{key}.sources"] if data.listed_sources else []
    if len(given) > 1:
        yield given, f"{' and '.join(given)} exclude each other. Set all but one to null."
    if data.chunk_size > 1 and (key != "data" or data.custom_dataset):
        yield [f"{key}.chunk_size"], f"{key}.chunk_size is only for training on files. Remove it."
    if data.packing and data.custom_dataset:
        yield (
            [f"{key}.packing", f"{key}.custom_dataset"],
            f"{key}.packing is only for token files. Remove it: a dataset can give doc_lens.",
        )
    if data.packing and data.chunk_size > 1:
        yield (
            [f"{key}.packing", f"{key}.chunk_size"],
            f"{key}.chunk_size keeps neighbours together, and packs have none. Set it to 1.",
        )
    if data.instance_table and (key != "data" or data.packing or given not in ([], ["data.paths"])):
        yield (
            [f"{key}.instance_table", f"{key}.packing", *given],
            f"{key}.instance_table is only for training on the data.paths that it was made for, "
            "with no data.packing. Set it to null to train on other instances.",
        )
    if data.label_mask_paths and data.paths and len(data.label_mask_paths) != len(data.paths):
        yield (
            [f"{key}.paths", f"{key}.label_mask_paths"],
            f"{key}.label_mask_paths names {len(data.label_mask_paths)} files and {key}.paths "
            f"{len(data.paths)}. Give one mask file for each token file.",
        )
    if data.listed_sources:
        yield from _source_conflicts(data, key)
    if (rule := data.instance_filter) and rule.repetition_min_period > rule.repetition_max_period:
        yield (
            [f"{key}.instance_filter.repetition_{end}_period" for end in ("min", "max")],
            f"{key}.instance_filter.repetition_min_period is above repetition_max_period.",
        )


def _source_conflicts(data: DataConfig, key: str) -> Iterator[Conflict]:
    keys = [f"{key}.sources"]
    for name, source in data.listed_sources.items():
        here, masks = f"{key}.sources.{name}", source.label_mask_paths
        if not re.fullmatch(r"[\w.+-]{1,100}", name):
            yield keys, f"The source {quoted(name)} needs a name of letters, digits and . _ + -"
        if not source.paths:
            yield keys, f"{here} is empty. Give it paths, or set it to null to remove it."
        if masks and len(masks) != len(source.paths):
            counts = f"names {len(masks)} files and {here}.paths {len(source.paths)}"
            yield keys, f"{here}.label_mask_paths {counts}. Give one for each token file."
    if not any(source.weight for source in data.listed_sources.values()):
        yield keys, f"Every weight under {key}.sources is zero. Give at least one a weight above 0."
    if data.label_mask_paths:
        yield keys, f"{key}.label_mask_paths is for {key}.paths. Give each source its own."
    if data.chunk_size > 1:
        yield keys, f"{key}.chunk_size is only for {key}.paths. Set it to 1."
