"""The settings in force, as a function of the file, the stages passed and the overrides."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

from olmo_resume.checkpoint import upgrade
from olmo_resume.checkpoint.source import Description
from olmo_resume.config import config_to_dict, config_to_yaml, stage_configs
from olmo_resume.config.fields import MAX_STAGES
from olmo_resume.config.keys import dotted, split_key, value_at
from olmo_resume.config.passed import Passed
from olmo_resume.config.stages import fold

RATE = "optimizer.learning_rate"
SOURCES = {"web": {"paths": ["w"]}, "cc-2024.10": {"paths": ["c"], "weight": 5}}


def staged(*sets, **settings):
    stages = [{"at": number, "set": each} for number, each in enumerate(sets, 1)]
    return yaml.safe_dump({"model": {"rope": True}, "stages": stages, **settings}, sort_keys=False)


@pytest.fixture
def job(load):
    """Resume where the last job ended, go on to this stage, and give the settings in force."""
    part = {}

    def job(text, *overrides, stage):
        nonlocal part
        declared = load(text, *overrides)
        passed = Passed.from_part(part).resumed_with(declared).up_to(stage, declared)
        part, found = json.loads(json.dumps(passed.to_part(declared))), []
        in_force = passed.settings_in_force(declared)
        # A requeue changes nothing, and neither does a start from the run's own config.yaml.
        for again in (declared, load(config_to_yaml(passed.spelt_out(declared, in_force)))):
            found.append(Passed.from_part(part).resumed_with(again).settings_in_force(again))
        assert found == [in_force, in_force]
        return config_to_dict(in_force)

    return job


@pytest.mark.parametrize(
    "history",
    [
        # The stage that each job reaches, the file's rate, the override, and the rate in force.
        [(1, 9, None, 1), (1, 9, 5, 5), (2, 9, 5, 2), (2, 9, None, 2), (2, 9, 5, 5)],
        [(1, 9, None, 1), (1, 9, 5, 5), (1, 9, None, 1), (2, 9, 6, 2), (2, 9, 7, 7)],
        [(1, 9, 5, 1), (1, 9, None, 1), (1, 9, 5, 5)],  # An override from the first step on.
        [(1, 9, 8, 1), (2, 9, 5, 2), (2, 9, 8, 2)],  # One on top of the launch script's own.
        [(1, 9, None, 1), (1, 7, None, 7), (2, 7, 5, 2), (2, 7, None, 2), (2, 6, None, 6)],
        [(1, 9, None, 1), (2, 7, None, 2), (2, 9, None, 2)],  # An edit to the file, undone.
    ],
)
def test_a_dropped_override_leaves_the_last_stages_value(job, history):
    for stage, in_file, override, expected in history:
        text = staged({RATE: 1}, {RATE: 2}, optimizer={"learning_rate": in_file})
        overrides = [] if override is None else [f"--{RATE}={override}"]
        assert value_at(job(text, *overrides, stage=stage), RATE) == expected


@pytest.mark.parametrize(
    ("section", "made", "changes"),
    [
        ("model.rope_scaling", {"factor": 4, "original_length": 16}, {"beta_fast": 9, "factor": 8}),
        ("model.rope_scaling", {"name": "llama3", "factor": 4}, {"low_freq_factor": 2}),
        ("data.sources.v1.5", {"paths": ["n"], "weight": 3}, {"max_passes": 2, "weight": 1}),
        ("data.instance_filter", {"repetition_max_period": 40}, {"repetition_min_period": 20}),
        ("float8", {"recipe": "rowwise"}, {"exclude": ["ff_out"], "recipe": "tensorwise"}),
    ],
)
def test_an_override_changes_one_key_of_a_section_that_a_stage_made(job, section, made, changes):
    text = staged({section: made, "precision": "amp_bf16"}, data={"sources": SOURCES})
    before = value_at(job(text, stage=1), section)
    assert before.items() >= made.items()
    for key, value in changes.items():
        found = job(text, f"--{section}.{key}={value}", stage=1)
        assert value_at(found, section) == before | {key: value}
    assert value_at(job(text, stage=1), section) == before


def test_a_section_that_is_made_anew_keeps_the_stages_other_keys(job):
    key = "model.rope_scaling"
    model = {"rope": True, "rope_scaling": {"original_length": 32}}
    text = staged({key: None}, {f"{key}.factor": 2}, model=model)
    assert value_at(job(text, stage=1), key) is None
    assert value_at(job(text, f"--{key}.factor=3", stage=1), key)["original_length"] == 32
    remade = value_at(job(text, f"--{key}.factor=3", stage=2), key)
    assert (remade["factor"], remade["original_length"]) == (2, 8192)
    edited = job(text, f"--{key}.factor=3", f"--{key}.beta_fast=9", stage=2)
    assert value_at(edited, key) == remade | {"beta_fast": 9}
    assert value_at(job(text, f"--{key}=null", stage=2), key) is None


def test_a_source_can_be_dropped_by_one_stage_and_brought_back_by_another(load):
    sets = {"data.sources.web": None}, {"data.sources.web.paths": ["w2"]}
    between = stage_configs(load(staged(*sets, data={"sources": SOURCES})))[1]
    assert stage_configs(between)[1].data.sources["web"].paths == ["w2"]


def test_a_section_that_needs_a_later_stage_says_so(load, refusal):
    text = staged({"data.sources.new.paths": ["n"]}, data={"sources": SOURCES})
    first, second = fold(load(text, "--data.sources.new.weight=2"), edits={})
    assert "data.sources.new has no paths" in first.problem
    assert second.problem is None and "new" not in first.config.data.sources
    assert "data.sources.other is empty" in refusal(text, "--data.sources.other.weight=2")
    assert "data.sources.new is null" in refusal(text, "--data.sources.new=null")


@pytest.mark.parametrize("name", ["cc-2024.10", "2024.10", "c++", "web.math", "paths", "a.weight"])
def test_a_sources_name_is_only_a_name(job, load, name):
    data = {"sources": {"web": {"paths": ["w"]}, name: {"paths": ["c"]}}}
    key = f"data.sources.{name}.weight"
    spellings = [{key: 3}, {"data": {"sources": {name: {"weight": 3}}}}]
    spellings += [{"data.sources": {name: {"weight": 3}}}, {f"data.sources[{name}].weight": 3}]
    for spelling in spellings:
        (stored,) = load(staged(spelling, data=data)).stages[0].set
        assert split_key(stored) == ("data", "sources", name, "weight")
    text = staged({key: 3}, data=data)
    for overrides, expected in [
        ([], [1, 3]),
        (["--data.sources.web.weight=7"], [7, 3]),
        ([f"--{key}=2", f"--data.sources.{name}.paths.0=moved/c"], [1, 2]),
    ]:
        sources = job(text, *overrides, stage=1)["data"]["sources"]
        assert [each["weight"] for each in sources.values()] == expected
    assert job(text, f"--data.sources.{name}=null", stage=1)["data"]["sources"][name] is None


def test_names_with_dots_in_overrides(load, refusal):
    config = load("{}", "--data.sources.v1.5.paths=[a]", "--data.sources.v2.0={paths: [b]}")
    assert list(config.data.sources) == ["v1.5", "v2.0"]
    config = load("{}", "--data.datasets.c4.en=[a]", "--data.datasets.c4.en.0=b")
    assert config.data.datasets == {"c4.en": ["b"]}
    assert list(load("data: {sources: {2024.10: {paths: a}}}").data.sources) == ["2024.10"]
    assert "mean data.sources.v1.5.weight?" in refusal("{}", "--data.sources.v1.5.wieght=2")
    assert dotted(("data", "sources", "a.weight")) == "data.sources[a.weight]"


def test_a_stage_that_was_stored_as_setting_all_the_sources_is_read_key_by_key(load):
    key = "data.sources.cc-2024.10.weight"
    declared = load(staged({key: 3}, {key: 4}, data={"sources": SOURCES}))
    own, first, second = (config_to_dict(c)["data"]["sources"] for c in stage_configs(declared))
    part = {"past": [{"at": 1, "set": {"data.sources": first}}], "replaced": {"data.sources": own}}
    blank = Description(**dict.fromkeys(Description.__dataclass_fields__))
    config = {"stages": [{"at": 2, "set": {"data.sources": second}}]}
    source = SimpleNamespace(description=replace(blank, config=config, parts={"stages": part}))
    upgrade.stages(source, declared.stages)
    assert source.description.parts["stages"] == Passed().up_to(1, declared).to_part(declared)
    assert source.description.config["stages"] == config_to_dict(declared)["stages"][1:]


def test_stages_have_a_limit(load, refusal):
    sets = [{RATE: number} for number in range(MAX_STAGES + 1)]
    assert stage_configs(load(staged(*sets[1:])))[-1].optimizer.learning_rate == MAX_STAGES
    assert "stages has 501 entries, and the limit is 500" in refusal(staged(*sets))
