"""Settings that are each valid, and together make a run or a score mean nothing, or little."""

from collections.abc import Iterator, Sequence

from olmo_resume.config.duration import parse_duration
from olmo_resume.config.reading.origins import quoted
from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.sections import DataConfig, ModelConfig

_ENDING_AT_THE_FLOOR = ("cosine_with_warmup", "linear_with_warmup", "cosine_linear_envelope", "wsd")


def meaningless(stages: Sequence[TrainConfig]) -> list[str]:
    """Reasons to refuse a run with these settings, stage by stage: nobody can want them."""
    checks = _never_learns, _clashing_scores, _unread_masks
    return list(dict.fromkeys(p for stage in stages for check in checks for p in check(stage)))


def doubtful(stages: Sequence[TrainConfig]) -> list[str]:
    """Warnings: an experiment may want these, but most who set them have made a mistake."""
    found: list[str] = []
    for config in stages:
        found += [*_of_the_update(config), *_of_the_schedule(config)]
        found += _of_the_data(config.data, config.model, "data")
        for index, evaluator in enumerate(config.evaluators):
            found += _of_the_data(evaluator.data, config.model, f"evaluators.{index}.data")
    return list(dict.fromkeys([*found, *_of_the_end(stages[-1])]))


def _one_step(config: TrainConfig) -> int:
    """In the scheduler's units."""
    tokens = config.global_train_batch_size * config.model.max_sequence_length
    return tokens if config.scheduler.units == "tokens" else 1


def _never_learns(config: TrainConfig) -> Iterator[str]:
    settings, model = config.scheduler, config.model
    if settings.name == "inverse_sqrt_with_warmup" and settings.t_warmup < 1:
        yield (
            "scheduler.t_warmup is 0, and inverse_sqrt_with_warmup multiplies the learning rate "
            "by sqrt(t_warmup / step), so every step would have a rate of 0. Set it to 1 or more."
        )
    ends_at_zero = settings.name in _ENDING_AT_THE_FLOOR and settings.alpha_f == 0
    end = settings.t_max
    if ends_at_zero and end is not None and max(end, settings.t_warmup) < _one_step(config):
        yield (
            f"scheduler.t_max ({end:,} {settings.units}) is over before the first step, and "
            "scheduler.alpha_f is 0, so every step would have a rate of 0. Raise or remove t_max."
        )
    if model.vocab_size == 1:
        yield "model.vocab_size is 1, so there is nothing to predict. Give the tokenizer's size."
    draws_with_it = model.init_fn != "mitchell" and not model.custom
    if model.init_std == 0 and draws_with_it and not config.load_path:
        yield "model.init_std is 0, and layers that begin as zeros never learn. Try 0.02."


def _clashing_scores(config: TrainConfig) -> Iterator[str]:
    first: dict[str, int] = {}
    for index, own in enumerate(config.evaluators):
        for label in (own.data.datasets or [own.label]) if own.type == "lm" else ():
            if config.evaluators[other := first.setdefault(label, index)] != own:
                yield (
                    f"evaluators.{other} and evaluators.{index} both have the label {quoted(label)}"
                    ", so one score would replace the other. Give each its own label."
                )


def _unread_masks(config: TrainConfig) -> Iterator[str]:
    evaluators = {f"evaluators.{at}.data": each.data for at, each in enumerate(config.evaluators)}
    for key, data in {"data": config.data, **evaluators}.items():
        if data.custom_dataset and data.label_mask_paths:
            yield (
                f"{key}.label_mask_paths is not read for a custom_dataset, so masked tokens would "
                "count. Set it to null, and name the items' own mask, if they have one, in "
                f"{key}.custom_dataset.collate_config.label_mask_field."
            )


def _of_the_update(config: TrainConfig) -> Iterator[str]:
    optimizer = config.optimizer
    if optimizer.learning_rate == 0 and not optimizer.groups:
        yield "optimizer.learning_rate is 0, so no weight will change."
    if optimizer.learning_rate * optimizer.weight_decay >= 1:
        yield (
            "optimizer.weight_decay times optimizer.learning_rate is 1 or more, so a step at the "
            "peak rate erases the weights."
        )
    if "adamw" in optimizer.rules and optimizer.eps == 0:
        yield "optimizer.eps is 0, so a weight whose gradient is 0 becomes NaN."
    if config.max_grad_norm is not None and config.max_grad_norm_ratio is not None:
        yield "max_grad_norm has no effect, since max_grad_norm_ratio is set."
    if config.early_stopping_factor is not None and config.early_stopping_factor <= 1:
        yield "early_stopping_factor is at most 1, so even a healthy run will be stopped."


def _of_the_schedule(config: TrainConfig) -> Iterator[str]:
    settings = config.scheduler
    if settings.name == "constant":
        return
    if settings.units == "tokens" and 0 < settings.t_warmup < _one_step(config):
        yield (
            f"scheduler.t_warmup is {settings.t_warmup:,} tokens, less than one step of "
            f"{_one_step(config):,}. Check scheduler.units."
        )
    amount, unit = parse_duration(config.max_duration)
    tokens_a_step = config.global_train_batch_size * config.model.max_sequence_length
    steps = {"steps": amount, "tokens": amount // tokens_a_step}.get(unit)
    # A short trial of a long run is usual. A warm-up in tokens that is read as steps is not.
    if settings.units == "steps" and steps and settings.t_warmup > max(100 * steps, 100_000):
        yield (
            f"scheduler.t_warmup is {settings.t_warmup:,} steps, and the run has {steps:,}. "
            "Check scheduler.units."
        )
    if settings.name in _ENDING_AT_THE_FLOOR and settings.alpha_f > 1:
        yield "scheduler.alpha_f is above 1, so the learning rate rises where it would decay."
    has_end = settings.name in _ENDING_AT_THE_FLOOR and settings.t_max is not None
    if has_end and (settings.t_max or 0) <= settings.t_warmup:
        yield (
            "scheduler.t_max, which counts from the run's start, is within scheduler.t_warmup. "
            "So the learning rate drops to its floor as soon as the warm-up ends."
        )


def _of_the_end(config: TrainConfig) -> Iterator[str]:
    settings, (amount, unit) = config.scheduler, parse_duration(config.max_duration)
    end = settings.t_max
    if settings.name not in _ENDING_AT_THE_FLOOR or settings.alpha_f or end is None:
        return
    if unit == settings.units and end < amount:
        yield (
            f"The learning rate is 0 from scheduler.t_max ({end:,} {unit}) to max_duration "
            f"({amount:,}), since scheduler.alpha_f is 0."
        )


def _of_the_data(data: DataConfig, model: ModelConfig, key: str) -> Iterator[str]:
    if data.generate_attention_mask and model.pad_token_id == model.eos_token_id:
        yield (
            f"{key}.generate_attention_mask masks model.pad_token_id, which equals "
            f"model.eos_token_id ({model.eos_token_id}). So no EOS is a target, and the model "
            "never learns to end a text. Give padding its own id, or turn the mask off."
        )
    elif data.generate_attention_mask and model.pad_token_id >= model.vocab_size:
        yield (
            f"{key}.generate_attention_mask masks nothing: model.pad_token_id "
            f"({model.pad_token_id}) lies beyond model.vocab_size."
        )
