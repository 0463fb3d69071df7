"""What a misspelt or misplaced key was probably meant to be."""

import difflib
from collections.abc import Iterable

from olmo_resume.config.fields import all_settings
from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.tree import join
from olmo_resume.errors import ConfigError

# Names from other trainers, which no spelling distance would find.
_ELSEWHERE = {
    "lr": "optimizer.learning_rate",
    "max_steps": "max_duration",
    "batch_size": "global_train_batch_size",
    "output_dir": "save_folder",
    "resume": "try_load_latest_save",
    "warmup_steps": "scheduler.t_warmup",
}


def nearest(word: str, options: Iterable[str], cutoff: float = 0.6) -> str | None:
    lowered = {option.lower(): option for option in options}
    found = difflib.get_close_matches(word[:100].lower(), lowered, n=1, cutoff=cutoff)
    return lowered[found[0]] if found else None


def unknown_key(origin: str, parent: str, name: str, section: type) -> ConfigError:
    """The error for `name`, which the section at the key `parent` does not have."""
    here = [key for key, _ in all_settings(section) if "[]" not in key]
    anywhere = [key for key, _ in all_settings(TrainConfig) if "[]" not in key]
    same_name = [key for key in anywhere if key.rpartition(".")[2] == name]
    if name in here:
        advice = "In a file, write each part of a dotted name as its own indented key."
    elif len(same_name) == 1 or name in _ELSEWHERE:
        advice = f"Did you mean {_ELSEWHERE.get(name) or same_name[0]}?"
    elif close := nearest(name, here, 0.8 if same_name else 0.6):
        advice = f"Did you mean {join(parent, close)}?"
    elif guess := " or ".join(same_name) or nearest(join(parent, name), anywhere):
        advice = f"Did you mean {guess}?"
    else:
        advice = "Remove it; docs/config.md lists every setting."
    return ConfigError(f"{origin}: {join(parent, name)} is not a setting. {advice}")
