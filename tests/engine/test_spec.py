"""The engine knows a model only by its spec, and hands its state on to the next config's."""

import ast
import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from olmo_resume.config import config_from_dict
from olmo_resume.data.batch import Batch
from olmo_resume.data.loader import StepData
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.model.build import build_spec
from olmo_resume.progress import Progress
from tests.conftest import ROOT
from tests.ranks import on_ranks
from tests.runs import LENGTH, SETTINGS, merged

FORK = {"model": {"custom": {"name": "olmo_resume.api.build_transformer"}}}
OF_ONE_MODEL = {"custom", "builtin", "Transformer", "TransformerSpec", "ModuleSpec", "Block"}
OF_ONE_MODEL |= {"role_by_name", "roles_of", "wte", "ff_out", "blocks"}


def words_of_one_model(source):
    """In names, attributes, imports, and strings that are dotted names."""
    words = set()
    for node in ast.walk(ast.parse(source)):
        for field in ("id", "attr", "name", "module", "arg", "value"):
            if isinstance(text := getattr(node, field, None), str):
                words.update(() if " " in text else text.split("."))
    return words & OF_ONE_MODEL


def test_no_code_in_the_engine_asks_whose_model_it_has():
    files = list((ROOT / "olmo_resume/engine").rglob("*.py"))
    assert files
    assert not {f.name: found for f in files if (found := words_of_one_model(f.read_text()))}


@pytest.mark.parametrize(
    "source",
    [
        "if config.model.custom: pass",
        "isinstance(module, Transformer)",
        "module.get_submodule('transformer.wte')",
        "from olmo_resume.model.custom.units import separable",
    ],
)
def test_asking_whose_model_it_is_is_found(source):
    assert words_of_one_model(source)


def test_the_built_in_model_and_its_fork_have_the_same_shapes_and_rows_with_no_weights():
    ours, fork = (build_spec(config_from_dict(merged(SETTINGS, each))) for each in ({}, FORK))
    assert all(each.is_meta for spec in (ours, fork) for each in spec.module.parameters())
    assert replace(fork.shapes, origins=None) == ours.shapes
    for name in ours.shapes.parameters:
        assert ours.initial_rows(name, 3, 9).equal(fork.initial_rows(name, 3, 9))


def take_a_step(engine):
    ids = torch.arange(2 * LENGTH).view(2, LENGTH)
    batch = replace(Batch.blank(2, LENGTH), input_ids=ids, labels=ids + 1)
    engine.measure(StepData(Progress(), np.arange(2), {0: batch}), 2, batch)
    gradients = engine.model.gradients()
    engine.update(gradients, dict.fromkeys(gradients, 1.0), 0.01)
    return engine.digest()


def hand_on(world):
    def config(**changes):
        return config_from_dict(merged(SETTINGS, changes))

    engine = TransformerEngine(config(), world)
    engine.initialize()
    state, model = take_a_step(engine), weakref.ref(engine.model.module)
    faster = config(optimizer={"eps": 0.1}, global_train_batch_size=6, softmax_auxiliary_loss=False)
    engine = engine.successor(faster)
    assert engine.model.module is model() and engine.digest() == state
    assert engine.optimizer.groups[0].eps == 0.1 and engine.loss_settings(1.0).z_multiplier == 0

    old, engine = engine, engine.successor(config(model={"rope_theta": 50}))
    gc.collect()
    assert old is not engine and model() is None and engine.digest() == state
    assert engine.model.module.config.rope_theta == 50 and engine.optimizer.updates == 1
    assert take_a_step(engine) != state


def test_a_successor_keeps_the_state_and_where_it_can_the_model():
    on_ranks(1, hand_on)
