"""OLMo-core's Adam, AdamW and SkipStepAdamW as our settings, group by group."""

import re
from collections import Counter, defaultdict
from fnmatch import fnmatch
from typing import Any, NamedTuple

from olmo_resume.compat.dcp import DcpFolder
from olmo_resume.compat.layers import Parts
from olmo_resume.compat.olmo_core.configs import Findings, Json, Unsupported, decode, only

KEY = "train_module.optim"
_OVERRIDES = f"{KEY}.group_overrides"


class Settings(NamedTuple):
    learning_rate: float
    weight_decay: float
    betas: tuple[float, ...]
    eps: float


class SavedGroups:
    """The groups' settings in a checkpoint, under each parameter's name or under a number."""

    def __init__(self, folder: DcpFolder | None) -> None:
        self._folder = folder
        self._numbers = dict[str, int]()
        number = 0
        while folder and (entry := f"optim.param_groups.{number}.params") in folder.entries:
            self._numbers |= dict.fromkeys(folder.value(entry), number)
            number += 1

    def get(self, parameter: str, key: str) -> Any:
        entry = f"optim.param_groups.{self._numbers.get(parameter, parameter)}.{key}"
        return self._folder.value(entry) if self._folder and entry in self._folder.entries else None


def translate(
    section: Any, parts: Parts, saved: SavedGroups, rate_from: str | None, findings: Findings
) -> Json:
    """`rate_from` names the saved value that is the peak rate, where the config's is not."""
    theirs = decode(section, KEY)
    only(
        theirs,
        KEY,
        "lr betas eps weight_decay group_overrides fixed_fields compile foreach fused dtype "
        "step_increment_bugfix rolling_interval_length sigma_factor",
    )
    if (dtype := getattr(theirs, "dtype", None)) not in (None, "float32"):
        findings.refuse(f"{KEY}.dtype", f"is {dtype}", "hold the moments in float32")
    by_group: dict[int, Settings] = {}
    by_name: dict[str, Settings] = {}
    for ours, names in parts.items():
        for name in names:
            number, options = _override(theirs, name)
            if number not in by_group:
                by_group[number] = _in_force(theirs, options, name, saved, rate_from, findings)
            if by_name.setdefault(ours, by_group[number]) != by_group[number]:
                problem = f"treats {name} otherwise than {next(iter(names))}, and they are one here"
                findings.refuse(_OVERRIDES, problem, "treat each such pair like its first")
    if type(theirs).__name__ == "AdamConfig" and any(s.weight_decay for s in by_name.values()):
        raise Unsupported(_OVERRIDES, "gives Adam a weight_decay, which AdamW applies otherwise")
    values = {"name": "adamw"} | _grouped(by_name)
    if hasattr(theirs, "sigma_factor"):
        keys = "rolling_interval_length", "sigma_factor"
        values["skip_step"] = {key: getattr(theirs, key) for key in keys}
    return values


def _override(theirs: Any, name: str) -> tuple[int, Json]:
    for number, override in enumerate(theirs.group_overrides or ()):
        if any(fnmatch(name, pattern) for pattern in override.params):
            if unknown := override.opts.keys() - {"lr", "initial_lr", *Settings._fields[1:]}:
                raise Unsupported(_OVERRIDES, f"sets {min(unknown)}")
            return number, override.opts
    return -1, {}


def _in_force(
    theirs: Any,
    options: Json,
    name: str,
    saved: SavedGroups,
    rate_from: str | None,
    findings: Findings,
) -> Settings:
    """As OLMo-core resumes: the checkpoint's values win, but for the `fixed_fields`."""
    stated = {"weight_decay": 0.0} | vars(theirs) | options
    stated.setdefault("initial_lr", stated["lr"])
    values: list[Any] = []
    for key in (rate_from or "initial_lr", *Settings._fields[1:]):
        fixed = key in theirs.fixed_fields and not key == rate_from == "initial_lr"
        given, found = (
            tuple(value) if isinstance(value, list) else value
            for value in (stated[key], None if fixed else saved.get(name, key))
        )
        if found is not None and found != given:
            findings.notes.append(
                f"The {key} of the group of {name} is {found} in the saved optimizer, and {given} "
                "in config.json. The saved one holds, as it does in OLMo-core."
            )
        values.append(given if found is None else found)
    return Settings(*values)


def _grouped(by_name: dict[str, Settings]) -> Json:
    """The commonest settings, OLMo's two switches for decay, and a group for each of the rest."""
    norms = [name for name in by_name if re.search(r"(norm|ln_f)\.weight$|\.bias$", name)]
    kinds = {"decay_embeddings": ["transformer.wte.weight"], "decay_norm_and_bias": norms}
    others = [each for name, each in by_name.items() if name not in norms]
    usual = max(Counter(others).items(), key=lambda item: (item[1], item[0].learning_rate))[0]
    values = usual._asdict()
    left = dict(by_name)
    undecayed = usual._replace(weight_decay=0.0)
    for switch, names in kinds.items():
        values[switch] = usual == undecayed or any(by_name[name] != undecayed for name in names)
        if not values[switch]:
            left = {name: each for name, each in left.items() if name not in names}
    members = defaultdict[Settings, list[str]](list)
    for name, each in left.items():
        pattern = re.sub(r"\.\d+\.", ".*.", name)
        alike = all(by_name[other] == each for other in by_name if fnmatch(other, pattern))
        if each != usual:
            members[each].append(pattern if alike else name)
    values["groups"] = [
        {"params": list(dict.fromkeys(names))}
        | {key: value for key, value in each._asdict().items() if value != values[key]}
        for each, names in members.items()
    ]
    return values
