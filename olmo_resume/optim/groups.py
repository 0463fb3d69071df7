"""How each parameter is updated: by the first group whose pattern it matches, or by its role."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from olmo_resume.config import OptimizerConfig
from olmo_resume.config.reading.suggest import nearest
from olmo_resume.config.roles import Role, role_by_name
from olmo_resume.config.sections import GroupConfig
from olmo_resume.errors import ConfigError


class Group(NamedTuple):
    names: list[str]
    rule: str  # adamw, lionw, muon or custom.
    weight_decay: float
    lr_factor: float
    betas: tuple[float, float]
    eps: float
    split: tuple[int, ...]  # In proportion. Empty leaves it to each parameter's role.
    args: dict[str, Any]


class _GroupKey(NamedTuple):
    """What a group's parameters have in common. Groups are sorted by it."""

    number: int  # In `optimizer.groups`, or -1 for those that match no pattern.
    spared: bool  # From weight decay.
    has_another_rule: bool  # Than `optimizer.name`.
    rule: str


def _decays(role: Role, config: OptimizerConfig) -> bool:
    """By OLMo's rules."""
    legacy = config.no_decay_norm_and_bias
    if role.kind == "vector":
        return config.decay_norm_and_bias if legacy is None else not legacy
    if role.kind == "embedding":
        return config.decay_embeddings if legacy is None else not legacy
    return True


def _rule(role: Role, config: OptimizerConfig) -> str:
    if config.custom:
        return "custom"
    return "adamw" if config.name == "muon" and role.kind != "matrix" else config.name


def _matches(names: list[str], config: OptimizerConfig) -> dict[str, int]:
    """The number of the first group that each name matches, if any."""
    found: dict[str, int] = {}
    for number, group in enumerate(config.groups):
        for pattern in group.params:
            if not (matched := [name for name in names if fnmatchcase(name, pattern)]):
                example = nearest(pattern, names) or names[len(names) // 2]
                raise ConfigError(
                    f"optimizer.groups.{number}.params: {pattern!r} matches no parameter. A "
                    f"pattern covers a whole name, such as {example}, and * stands for any text."
                )
            found = dict.fromkeys(matched, number) | found
        if number not in found.values():
            raise ConfigError(
                f"optimizer.groups.{number} has no parameter: each goes to the first group that "
                "it matches. Move this one up, or remove it."
            )
    return found


def parameter_groups(
    names: Iterable[str], config: OptimizerConfig, roles: Mapping[str, Role] | None = None
) -> list[Group]:
    """First those that match no pattern, the decayed before the others. None is empty."""
    ordered = sorted(names)
    numbers = _matches(ordered, config)
    members: dict[_GroupKey, list[str]] = {}
    for name in ordered:
        role = roles[name] if roles else role_by_name(name)
        number = numbers.get(name, -1)
        own = _settings_of(number, config)
        rule = own.optimizer or _rule(role, config)
        key = _GroupKey(
            number=number,
            spared=own.weight_decay is None and not _decays(role, config),
            has_another_rule=rule != config.name,
            rule=rule,
        )
        members.setdefault(key, []).append(name)
    return [_group(found, key, config) for key, found in sorted(members.items())]


def _settings_of(number: int, config: OptimizerConfig) -> GroupConfig:
    return config.groups[number] if number >= 0 else GroupConfig([])


def _group(names: list[str], key: _GroupKey, config: OptimizerConfig) -> Group:
    own = _settings_of(key.number, config)
    decay = config.weight_decay
    if own.weight_decay is not None:
        decay = own.weight_decay
    elif key.rule == "custom" and config.custom:
        decay = (config.custom.args or {}).get("weight_decay", decay)
    return Group(
        names=names,
        rule=key.rule,
        weight_decay=0.0 if key.spared else decay,
        lr_factor=1.0 if own.learning_rate is None else own.learning_rate / config.learning_rate,
        betas=own.betas or config.betas,
        eps=config.eps if own.eps is None else own.eps,
        split=tuple(own.split or ()),
        args=own.args or {},
    )
