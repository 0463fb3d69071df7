import pytest

from olmo_resume.config import config_from_dict
from olmo_resume.errors import ConfigError


def advice(section, name):
    with pytest.raises(ConfigError, match="is not a setting") as error:
        config_from_dict({section: {name: 1}} if section else {name: 1})
    return str(error.value)


@pytest.mark.parametrize(
    "name",
    ["lora_rank", "n_experts", "ssm_state_size", "window", "mask_token_id", "lora_dropout"],
)
def test_a_forks_key_gets_no_far_fetched_guess(name):
    assert "Did you mean" not in advice("model", name)
    assert "Did you mean" not in advice("optimizer", name)


@pytest.mark.parametrize(
    ("section", "name", "meant"),
    [
        ("model", "num_layers", "model.n_layers"),
        ("model", "dmodel", "model.d_model"),
        ("model", "seed", "seed"),
        ("model", "moe_top_k", "model.moe.top_k"),
        ("scheduler", "warmup", "scheduler.t_warmup"),
        ("", "sede", "seed"),
        ("", "maxDuration", "max_duration"),
        ("", "wandb_project", "wandb.project"),
    ],
)
def test_a_slip_gets_the_key_that_was_meant(section, name, meant):
    assert f"Did you mean {meant}?" in advice(section, name)
