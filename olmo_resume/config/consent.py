"""A run folder or a checkpoint may come from anyone. So its settings are read as plain values,
and the code and the environment variables that they name need consent."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from olmo_resume.config.dump import plain, unescape
from olmo_resume.config.loader import config_from_dict, load_config
from olmo_resume.config.reading.extends import is_stored_config, read_files
from olmo_resume.config.reading.yaml_reader import read_yaml
from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.secrets import HIDDEN, Keys, leaves, missing_secrets, with_leaves
from olmo_resume.config.sections import DataConfig
from olmo_resume.errors import UserError

FLAG = "--import-code"

_ADVICE = f"If it is your own run, or you trust it, add {FLAG} to this command."
_MODELS = ("olmo_resume.from_transformers", "olmo_resume.build_transformer")
_PLACES = ("save_folder", "remote_save_folder", "load_path")
_INTERPOLATION = re.compile(r"(?<!\\)(\\\\)*\$\{")
_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*([^\s,{}]+)\s*(?:,([^{}]*))?\}")
_TYPED_NAME = re.compile(r"""\b(name|collate.fn|module)['"]?\s*[=: ]\s*['"]?([\w.]+)""")


def read_run_config(folder: Path) -> TrainConfig:
    """The run's `config.yaml`. No interpolation is run: OmegaConf's can import a module."""
    path = folder / "config.yaml"
    return config_from_dict(unescape(read_yaml(path)), str(path))


def require_consent_to_load(path: Path, overrides: Sequence[str], *, trains: bool) -> None:
    """For a command that takes a config file, which may be or extend one that a run has stored."""
    files = read_files(path)
    if not (stored := [file for file in files if is_stored_config(file.path)]):
        return
    for file in stored:
        for keys, value in leaves(file.values):
            if _INTERPOLATION.search(str(value)):
                key = ".".join(map(str, keys))
                raise UserError(f"{file.path} takes {key} from a variable or a resolver. {_ADVICE}")
    config = load_config(path, overrides, unneeded=_PLACES, unmatched_globs=[])
    names = datasets_of_evaluators(config)
    if trains:
        names += [*code_of(config.data), *(each.name for each in config.callbacks)]
    written = [
        f"{keys[-1]}={value}"
        for file in files
        if not is_stored_config(file.path)
        for keys, value in leaves(file.values)
        if keys
    ]
    require_consent(config, stored[0].path, typed_in([*overrides, *written]), names)


def with_variables(
    config: TrainConfig, where: object, *, needed: Collection[str], consent: bool
) -> TrainConfig:
    """Fill in the variables that stored settings name, under the dotted keys that are `needed`."""
    read, prefixes = dict(config.from_environment), tuple(f"{key}." for key in needed)

    def is_needed(keys: Keys) -> bool:
        return f"{'.'.join(map(str, keys))}.".startswith(prefixes)

    def fill(keys: Keys, value: Any) -> Any:
        def look_up(match: re.Match[str]) -> str:
            name = match[1]
            default = match[2]
            key = ".".join(map(str, keys))
            if not consent:
                raise UserError(f"{where} takes {key} from the variable {name}. {_ADVICE}")
            if name in os.environ:
                return read.setdefault(name, os.environ[name])
            if default is None or HIDDEN.fullmatch(default):
                raise UserError(
                    f"{where} takes {key} from the variable {name}, which is not set. "
                    f"Set it, or pass --{key}=VALUE."
                )
            return default

        is_text = isinstance(value, str)
        return _VARIABLE.sub(look_up, value) if is_text and is_needed(keys) else value

    values = with_leaves(plain(config), fill)
    used = with_leaves(values, lambda keys, value: value if is_needed(keys) else None)
    for problem in missing_secrets(used):
        raise UserError(f"{where}: {problem}")
    return replace(config_from_dict(values), from_environment=read)


def is_built_in(name: str) -> bool:
    """One of this package's public classes or models, or one of torch's optimizers."""
    return (
        name in _MODELS or re.fullmatch(r"(olmo_resume|torch\.optim)\.[A-Z]\w+", name) is not None
    )


def require_consent(
    config: TrainConfig, where: object, given: Collection[str], more: Collection[str] = ()
) -> None:
    """Refuse a user's own model, optimizer or `more` code, unless they have `given` its name."""
    entries = config.model.custom, config.optimizer.custom
    names = [*(entry.name for entry in entries if entry), *more]
    names = [name for name in dict.fromkeys(names) if not is_built_in(name)] + _hub_kernels(config)
    if unasked := [name for name in names if name not in given]:
        raise UserError(
            f"{where} names {' and '.join(unasked)}, which this command would have to "
            f"import and run. {_ADVICE}"
        )


def _hub_kernels(config: TrainConfig) -> list[str]:
    """transformers downloads and imports an implementation that is named as OWNER/REPOSITORY."""
    arguments = leaves(config.model.custom.args if config.model.custom else None)
    return [
        value for keys, value in arguments if "implementation" in str(keys) and "/" in str(value)
    ]


def datasets_of_evaluators(config: TrainConfig) -> list[str]:
    return [name for each in config.evaluators for name in code_of(each.data)]


def code_of(data: DataConfig) -> list[str]:
    """The whole dotted names that a custom dataset imports."""
    if (dataset := data.custom_dataset) is None:
        return []
    name = f"{dataset.module}.{dataset.name}" if dataset.module else dataset.name
    if not (collate := dataset.collate_fn):
        return [name]
    return [name, collate if "." in collate else f"{name.rpartition('.')[0]}.{collate}"]


def typed_in(overrides: Collection[str]) -> set[str]:
    """The code that a command line's overrides name."""
    found = _TYPED_NAME.findall(" ".join(overrides))
    names = {text for key, text in found if key != "module"}
    modules = {text if key == "module" else text.rpartition(".")[0] for key, text in found}
    return names | {f"{module}.{name}" for module in modules for name in names}
