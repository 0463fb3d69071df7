"""`model.custom`: the whole promise, for a model that is not the built-in one."""

import pytest

from tests.forks import plain
from tests.forks.jobs import HERE, TRANSFORMERS, bigram, flags, run_all
from tests.runs import Lab, assert_same_run, merged, write_tokens

OWN = {
    "altered": {"name": "examples.new_block.build_model", "args": {"experts": 12}},
    "own": {"name": f"{HERE}.Own"},
    "new head": {"name": f"{HERE}.new_head"},
}


def train_straight_and_moved(lab, models):
    def jobs(kind, *more):
        return [flags(f"{name} {kind}", custom, *more) for name, custom in models.items()]

    recomputed = "--activation_checkpointing=whole_layer"
    for ranks, some in (
        (3, jobs("moved", "--stop_at=2")),
        (2, jobs("moved", "--stop_at=4", recomputed)),
        (1, jobs("moved") + jobs("straight")),
    ):
        output = run_all(lab, some, ranks)
        assert output.count("ended with 0") == ranks * len(some), output
        assert "does not match" not in output and "will change this run" not in output


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    evaluators = [{"label": "held", "data": {"paths": ["held.npy"]}}]
    settings = merged(plain.SETTINGS, {"evaluators": evaluators, "eval_interval": 3})
    lab = Lab(tmp_path_factory.mktemp("custom"), **settings)
    write_tokens(lab / "held.npy", 4, seed=9)
    train_straight_and_moved(lab, OWN)
    return lab


@pytest.mark.parametrize("name", OWN)
def test_other_ranks_and_recomputation_change_no_bit(lab, name):
    assert_same_run(lab / f"{name} straight", lab / f"{name} moved")


@pytest.mark.parametrize("name", OWN)
def test_it_equals_a_plain_torch_loop(lab, name):
    plain.assert_equals_a_plain_loop(lab, f"{name} straight")


@pytest.mark.slow
def test_dense_and_expert_models_of_transformers_get_the_same(lab):
    train_straight_and_moved(lab, TRANSFORMERS)
    for name in TRANSFORMERS:
        assert_same_run(lab / f"{name} straight", lab / f"{name} moved")
        plain.assert_equals_a_plain_loop(lab, f"{name} straight")
    assert lab.rows("mixtral moved")[-1]["train/AuxLoss"] > 1


def test_the_built_in_model_returned_unchanged_keeps_its_bits(tmp_path):
    lab = Lab(tmp_path, max_duration=3, precision="amp_bf16", fused_loss=True)
    run_all(lab, [flags("stock", None), flags("custom", {"name": f"{HERE}.unchanged"})])
    assert_same_run(lab / "stock", lab / "custom")


MISTAKES = {
    "cannot import build from no_such_module": [{"name": "no_such_module.build"}],
    "cannot import absent from": [{"name": f"{HERE}.absent"}],
    "widht": [{"name": f"{HERE}.Own", "args": {"widht": 3}}],
    "returned NoneType": [{"name": f"{HERE}.nothing"}],
    "cannot be called with input_ids alone": [{"name": f"{HERE}.without_forward"}],
    "returned tuple": [bigram("tuple")],
    "returned shape (2, 16, 7)": [bigram("narrow")],
    "returned shape (2, 101)": [bigram("last")],
    "logits with no gradient": [bigram("detached")],
    "Wide must be a tensor of one number": [bigram("vector loss")],
    "leaves hole unfilled": [bigram("unfilled")],
    "hole.weight has no values": [bigram("meta")],
    "a parameter, at": [{"name": f"{HERE}.Reaching", "args": {"early": True}}],
    "uses layers.0.linear.weight out": [{"name": f"{HERE}.Reaching", "args": {"early": False}}],
    "would ignore the documents of": [bigram(None), "--data.generate_doc_lengths"],
    "fused_loss needs": [bigram(None), "--fused_loss"],
    "none was found": [bigram(None), "--activation_checkpointing=whole_layer"],
}


def test_a_mistake_gets_one_error_on_every_rank_before_anything_is_saved(tmp_path):
    lab = Lab(tmp_path)
    output = run_all(lab, [flags("run", *each) for each in MISTAKES.values()], ranks=2)
    assert output.count("ended with 2") == 2 * len(MISTAKES), output
    assert {phrase: output.count(phrase) for phrase in MISTAKES} == dict.fromkeys(MISTAKES, 2)
    assert not list(lab.folder.glob("run/step*"))
