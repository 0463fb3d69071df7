"""What a misspelt or misplaced key was probably meant to be."""

import difflib
import re
from collections.abc import Iterable

from olmo_resume.config.fields import all_settings
from olmo_resume.config.keys import Keys
from olmo_resume.config.reading.origins import MAX_DEPTH, shown_key
from olmo_resume.config.schema import TrainConfig
from olmo_resume.errors import ConfigError

# Names from other trainers, which no spelling distance would find.
_ELSEWHERE = {
    **dict.fromkeys(("extend", "base", "_base_", "defaults", "include", "inherit"), "extends"),
    "lr": "optimizer.learning_rate",
    "max_steps": "max_duration",
    "batch_size": "global_train_batch_size",
    "output_dir": "save_folder",
    "resume": "try_load_latest_save",
    "warmup_steps": "scheduler.t_warmup",
    "hidden_size": "model.d_model",
    "seq_len": "model.max_sequence_length",
}
_WORD = re.compile(r"[a-z0-9]+")


def nearest(word: str, options: Iterable[str], cutoff: float = 0.6) -> str | None:
    lowered = {option.lower(): option for option in options}
    found = difflib.get_close_matches(word[:100].lower(), lowered, n=1, cutoff=cutoff)
    return lowered[found[0]] if found else None


def _resembles(word: str, other: str, cutoff: float) -> bool:
    ratio = difflib.SequenceMatcher(None, word, other).ratio()
    return abs(len(word) - len(other)) <= 1 and ratio >= cutoff


def _misspelt(name: str, keys: Iterable[str]) -> str | None:
    """The nearest key that has each of the name's words, so that `moe_size` is not `mlp_size`."""
    words = _WORD.findall(name[:100].lower())

    def fits(key: str) -> bool:
        theirs = _WORD.findall(key)
        return _resembles("".join(words), "".join(theirs), 0.95) or all(
            any(_resembles(word, w, 0.72) or w.startswith(word) or word[0] == w for w in theirs)
            for word in words
        )

    return nearest(name, filter(fits, keys), 0.7)


def unknown_key(origin: str, parent: Keys, name: str, section: type) -> ConfigError:
    """The error for `name`, which the section at the key `parent` does not have."""
    here = [key for key, _ in all_settings(section) if "[]" not in key]
    anywhere = [key for key, _ in all_settings(TrainConfig) if "[]" not in key]
    # A fork's `model.window` is no misplaced `spikes.window`: one plain word tells too little.
    same_name = [
        key
        for key in anywhere
        if key.rpartition(".")[2] == name and ("_" in name or not parent or "." not in key)
    ]
    if name == "extends":
        advice = "Write `extends` at the top level of a config file of your own."
    elif name in here:
        advice = "In a file, write each part of a dotted name as its own indented key."
    elif len(same_name) == 1 or name in _ELSEWHERE:
        advice = f"Did you mean {_ELSEWHERE.get(name) or same_name[0]}?"
    elif close := _misspelt(name, here):
        advice = f"Did you mean {shown_key((*parent, *close.split('.')))}?"
    elif guess := " or ".join(same_name) or _misspelt(name, anywhere):
        advice = f"Did you mean {guess}?"
    else:
        advice = "Remove it; `olmo-resume docs config` lists every setting."
        if "custom.args" in here:
            advice += f" Those of your own code go under {shown_key((*parent, 'custom', 'args'))}."
    key = shown_key((*parent, *name.split(".", MAX_DEPTH)))
    return ConfigError(f"{origin}: {key} is not a setting. {advice}")
