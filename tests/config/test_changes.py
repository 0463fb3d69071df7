import pytest

from olmo_resume.config import config_to_dict
from olmo_resume.config.changes import Change, compare


@pytest.fixture
def changes(load):
    def changes(text, *overrides):
        return compare(config_to_dict(load(text)), config_to_dict(load(text, *overrides)))

    return changes


@pytest.mark.parametrize(
    ("override", "kind"),
    [
        ("optimizer.learning_rate=1e-5", "training"),
        ("optimizer.betas=[0.9,0.99]", "training"),
        ("max_duration=5", "training"),
        ("data.skip=3", "training"),
        ("compile={}", "training"),
        ("model.layer_norm_type=low_precision", "training"),
        ("model.layer_norm_type=rms", "structural"),
        ("model.n_layers=3", "structural"),
        ("model.d_model=48", "structural"),
        ("model.mlp_ratio=8", "structural"),
        ("model.multi_query_attention=true", "structural"),
        ("model.include_bias=false", "structural"),
        ("model.max_sequence_length=64", "data"),
        ("seed=1", "data"),
        ("data.seed=1", "data"),
        ("data.memmap_dtype=uint32", "data"),
        ("data.paths=[moved]", "operational"),
        ("checkpoint.async=false", "operational"),
        ("stop_at=5", "operational"),
        ("fast_forward_batches=3", "one_shot"),
    ],
)
def test_one_changed_setting_is_one_change_under_its_own_name(changes, override, kind):
    (change,) = changes("model: {rope: true}", override)
    assert (change.key, change.kind) == (override.partition("=")[0], kind)


def test_a_setting_takes_the_class_of_the_shape_that_it_decides(changes):
    assert changes("{}", "model.max_sequence_length=64")[0].kind == "structural"
    assert changes("{}", "model.vocab_size=50300")[0].kind == "operational"
    assert changes("model: {embedding_size: null}", "model.vocab_size=50300") == [
        Change("model.vocab_size", 50257, 50300, "structural")
    ]


def test_another_spelling_is_no_change(changes):
    assert not changes(
        "max_duration: 2e3T\nthreads: 4",
        *("max_duration=2000T", "data.seed=6198", "fused_loss=false", "threads=null"),
        *("model.n_kv_heads=12", "model.mlp_ratio=1", "model.mlp_hidden_size=3072"),
        *("model.bias_for_layer_norm=true", "sharded_checkpointer=local"),
    )


def test_only_what_the_old_config_states_is_compared(load):
    old = {"model": {"n_kv_heads": 12, "mlp_hidden_size": 64}}
    assert compare(old, config_to_dict(load("seed: 1"))) == [
        Change("model.mlp_hidden_size", 64, 3072, "structural")
    ]
