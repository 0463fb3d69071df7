"""A run folder or a checkpoint may come from anyone, so the code that it names needs consent."""

import re
from collections.abc import Collection

from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.sections import DataConfig
from olmo_resume.errors import UserError

FLAG = "--import-code"


def is_built_in(name: str) -> bool:
    """One of this package's public classes, or one of torch's optimizers."""
    return re.fullmatch(r"(olmo_resume|torch\.optim)\.[A-Z]\w+", name) is not None


def require_consent(
    config: TrainConfig, where: object, given: Collection[str], more: Collection[str] = ()
) -> None:
    """Refuse a user's own model, optimizer or `more` code, unless they have `given` its name."""
    model, optimizer = config.model.custom, config.optimizer.custom
    names = [model.name] if model else []
    others = [*([optimizer.name] if optimizer else []), *more]
    names += [name for name in others if not is_built_in(name)]
    if unasked := [name for name in names if name not in given]:
        raise UserError(
            f"{where} names {' and '.join(unasked)}, which this command would have to "
            f"import and run. If it is your own run, or you trust it, add {FLAG} to this command."
        )


def datasets_of_evaluators(config: TrainConfig) -> list[str]:
    return [name for each in config.evaluators for name in code_of(each.data)]


def code_of(data: DataConfig) -> list[str]:
    dataset = data.custom_dataset
    return [name for name in (dataset.name, dataset.collate_fn) if name] if dataset else []


def typed_in(overrides: Collection[str]) -> set[str]:
    """The dotted names in a command line's overrides."""
    return {name for each in overrides for name in re.findall(r"[\w.]+", each)}
