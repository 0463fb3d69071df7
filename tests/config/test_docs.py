"""The table in docs/config.md says what the dataclasses and the code do."""

import ast
import dataclasses
import json
import re

from olmo_resume.compat.olmo.writer import NEWER_MODEL_OPTIONS
from olmo_resume.config import TrainConfig
from olmo_resume.config.fields import all_settings, section_of
from olmo_resume.config.sections import MUON_SETTINGS, RopeScalingConfig
from tests.conftest import ROOT

NEW = (
    "context_parallel",
    "expert_parallel",
    "determinism",
    "reduce_group_size",
    "threads",
    "hang_timeout",
    "data.skip",
)

NEW += tuple(key for key, _ in all_settings(RopeScalingConfig, "model.rope_scaling."))
NEW += tuple(f"model.{key}" for key in NEWER_MODEL_OPTIONS)
NEW += ("stages", "stages[].at", "stages[].set", "scheduler.t_decay", "scheduler.decay")
NEW += ("data.on_change", *(key for key, _ in all_settings(TrainConfig) if "data.sources" in key))
NEW += ("model.custom.name", "model.custom.args")
NEW += tuple(key for key, _ in all_settings(TrainConfig) if key.startswith("model.moe."))
NEW += ("float8", "float8.recipe", "float8.exclude")
NEW += ("save_every", "tensorboard", "tokenizer.on_mismatch")
NEW += ("loss_denominator", "loss_groups", "data.chunk_size", "scheduler.olmo_core")
NEW += ("optimizer.step_increment_bugfix", "data.packing", "data.instance_table", "stop_at_epoch")
NEW += tuple(key for key, _ in all_settings(TrainConfig) if "skip_step" in key)
NEW += tuple(f"optimizer.{key}" for key in MUON_SETTINGS)
NEW += tuple(k for k, _ in all_settings(TrainConfig) if re.match(r"optimizer.(custom|groups)", k))


def documented_settings():
    return {key: each for key, each in all_settings(TrainConfig) if "[].data." not in key}


def cells(setting):
    """A row's default and class."""
    if setting.default is dataclasses.MISSING:
        default = "required"
    else:
        default = "{}" if dataclasses.is_dataclass(setting.default) else json.dumps(setting.default)
        default = f"`{default}`".replace('"', "")
    return [default, "obsolete" if setting.rules.obsolete else setting.rules.kind]


def test_the_table_matches_the_dataclasses():
    page = (ROOT / "docs/config.md").read_text().partition("### Top level")[2]
    rows = {
        key: [cell.strip() for cell in rest.split("|")]
        for key, rest in re.findall(r"^\| `(.+?)` \|(.*)\|$", page, re.MULTILINE)
    }
    settings = documented_settings()
    assert {key: row[:2] for key, row in rows.items()} == {k: cells(s) for k, s in settings.items()}
    for key, setting in settings.items():
        works, _, refused = rows[key][2].partition("Refused:")
        assert setting.rules.obsolete or all(f"`{x}`" in works for x in setting.rules.choices), key
        assert re.findall("`(.+?)`", refused) == list(setting.rules.refused), key


def test_all_of_olmos_keys_are_there(shared):
    reference = (shared / "olmo/reference.md").read_text().partition("## 2. Model")[0]
    words = set(re.findall(r"\w+", reference))
    olmos = [
        key
        for key in documented_settings()
        if key not in NEW
        and not re.match(r"(audit|checkpoint|recovery|spikes|callbacks|sinks)\b", key)
    ]
    assert len(olmos) == 189
    assert [key for key in olmos if key.rpartition(".")[2] not in words] == []


def test_every_setting_that_works_is_read_somewhere():
    """By name only, so it finds a setting that was forgotten, not one that is misused."""
    only_check_or_compare = {"validate.py", "conflicts.py", "changes.py", "suggest.py"}
    names = {"fullgraph"}  # The compile section is passed to torch whole.
    for path in (ROOT / "olmo_resume").rglob("*.py"):
        if path.parent.name != "config" or path.name not in only_check_or_compare:
            nodes = list(ast.walk(ast.parse(path.read_text())))
            names |= {node.value for node in nodes if isinstance(node, ast.Constant)}
            names |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    unread = [
        key
        for key, setting in documented_settings().items()
        if not (setting.rules.obsolete or section_of(setting.type) or setting.attribute in names)
    ]
    assert unread == []
