"""Checks of the `optimizer` section that span its settings."""

from collections.abc import Iterator

from olmo_resume.config.fields import Conflict
from olmo_resume.config.sections import MUON_SETTINGS, OptimizerConfig

# A group's setting, and the rules that read it.
_READ_BY = {
    "betas": {"adamw", "lionw"},
    "eps": {"adamw"},
    "split": {"muon"},
    "args": {"custom"},
}
_SET_BY_THE_TRAINER = {"lr": "learning_rate", "params": "groups"}


def optimizer_conflicts(config: OptimizerConfig) -> Iterator[Conflict]:
    if config.custom and config.name == "muon":
        yield (
            ["custom", "name"],
            "optimizer.custom and optimizer.name: muon exclude each other. To use both, give some "
            "parameters `optimizer: muon` under optimizer.groups.",
        )
    for key, ours in _SET_BY_THE_TRAINER.items():
        if config.custom and key in (config.custom.args or {}):
            yield ["custom"], f"optimizer.custom.args holds {key}. Set optimizer.{ours} instead."
    if config.selective_updates and config.rules & {"muon", "custom"}:
        yield (
            ["selective_updates"],
            "optimizer.selective_updates is only for AdamW and LionW. Set it to false.",
        )
    if len(config.ns_coefficients) != 3:
        yield ["ns_coefficients"], "optimizer.ns_coefficients must be three numbers."
    by_role = OptimizerConfig(name=config.name, custom=config.custom).rules
    for number, group in enumerate(config.groups):
        key, rules = f"optimizer.groups.{number}", {group.optimizer} if group.optimizer else by_role
        if not group.params:
            yield ["groups"], f"{key}.params is empty. Give it a pattern, such as '*.bias'."
        if group.learning_rate is not None and not config.learning_rate:
            yield (
                ["groups", "learning_rate"],
                f"{key}.learning_rate follows the schedule of optimizer.learning_rate, which is 0. "
                "Raise that, and give the other parameters a group with a rate of 0.",
            )
        for name, readers in _READ_BY.items():
            if getattr(group, name) is not None and not rules & readers:
                yield ["groups"], f"{key}.{name} is only for {' and '.join(sorted(readers))}."
        for name in (group.args or {}).keys() & {"weight_decay", *_SET_BY_THE_TRAINER}:
            ours = {"lr": "learning_rate"}.get(name, name)
            yield ["groups"], f"{key}.args holds {name}. Set {key}.{ours} instead."


def optimizer_notices(config: OptimizerConfig) -> list[str]:
    def changed(*names: str) -> str:
        usual = OptimizerConfig()
        return ", ".join(f"optimizer.{n}" for n in names if getattr(config, n) != getattr(usual, n))

    lines = []
    if "muon" not in config.rules and (listed := changed(*MUON_SETTINGS)):
        lines.append(f"No parameter is under Muon, so there is no effect of {listed}.")
    if config.rules == {"custom"} and (listed := changed("betas", "eps")):
        lines.append(f"A custom optimizer is not given {listed}. Its own go in its args.")
    return lines
