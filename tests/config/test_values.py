"""Types, defaults, older spellings, and what is said about a mistake."""

import json

import pytest
import yaml

from olmo_resume.config import (
    TrainConfig,
    config_from_dict,
    config_to_dict,
    config_to_yaml,
    load_config,
    read_yaml,
)
from olmo_resume.config.duration import parse_duration
from olmo_resume.config.validate import check_trainable, notices
from olmo_resume.errors import ConfigError


def flattened(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def test_defaults_equal_those_that_olmo_resolved(golden):
    set_by_olmo = {"device_train_batch_size", "device_train_grad_accum", "model.precision"}
    runs = sorted(golden.glob("runs/*/step*/config.yaml"))
    assert len(runs) == 4
    for path in runs:
        theirs = dict(flattened(read_yaml(path)))
        ours = dict(flattened(config_to_dict(load_config(path.parents[1] / "config.yaml"))))
        assert len(theirs) > 130
        assert {key for key in theirs if theirs[key] != ours[key]} <= {*set_by_olmo, "stop_at"}


def test_every_spelling_of_a_number_gives_the_same_config(load, refusal):
    configs = []
    for spelling in ("3e-4", "3.0e-4", "0.0003", "3E-04", ".0003", "'3e-4'"):
        configs.append(load(f"optimizer:\n  learning_rate: {spelling}"))
        configs.append(load("{}", f"--optimizer.learning_rate={spelling}"))
    configs.append(load(config_to_yaml(configs[0])))
    assert all(config == configs[0] for config in configs)
    assert configs[0].optimizer.learning_rate == 0.0003
    assert refusal("optimizer:\n  learning_rate: fast") == (
        "run.yaml, line 2: optimizer.learning_rate must be a number, not 'fast'."
    )
    assert "optimizer.learning_rate" in refusal("{}", "--optimizer.learning_rate=fast")


@pytest.mark.parametrize(
    ("key", "spelling", "expected"),
    [
        ("determinism", "off", "off"),
        ("determinism", "OFF", "off"),
        ("determinism", "'off'", "off"),
        ("run_name", "no", "no"),
        ("run_name", "1.10", "1.10"),
        ("run_name", "007", "007"),
        ("run_name", "2024-01-01", "2024-01-01"),
        ("run_name", "~", None),
        ("seed", "1_000", 1000),
        ("seed", "1e3", 1000),
        ("seed", "0x10", 16),
        ("seed", "9007199254740993", 2**53 + 1),
        ("dry_run", "yes", True),
        ("dry_run", "True", True),
        ("save_data_indices", "off", False),
        ("save_data_indices", "0", False),
        ("time_limit", "47:30:00", 171000.0),
        ("max_duration", "1e3", 1000),
        ("max_duration", "'500'", 500),
        ("max_duration", "2e12T", "2e12T"),
        ("device_train_microbatch_size", "Auto", "auto"),
        ("activation_checkpointing", "true", "whole_layer"),
        ("activation_checkpointing", "false", None),
        ("auxiliary_loss_multiplier", "null", 1e-4),
        ("save_folder", "~/my runs/é", "/home/someone/my runs/é"),
    ],
)
def test_a_value_means_the_same_in_a_file_and_an_override(
    load, monkeypatch, key, spelling, expected
):
    monkeypatch.setenv("HOME", "/home/someone")
    for config in (load(f"{key}: {spelling}"), load("{}", f"--{key}={spelling}")):
        assert getattr(config, key) == expected
        assert type(getattr(config, key)) is type(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("model:\n  d_modle: 8", ["line 2", "model.d_modle", "mean model.d_model?"]),
        ("learning_rate: 1", ["mean optimizer.learning_rate?"]),
        ("optimizer: {lr: 1}", ["mean optimizer.learning_rate?"]),
        ("model.d_model: 8", ["its own indented key"]),
        ("evaluators:\n- label: a\n  data: {pats: []}", ["line 3", "evaluators[0].data.paths?"]),
        ("evaluators:\n- type: lm", ["line 2", "evaluators[0] needs", "label"]),
        ("precision: bf16", ["precision", "mean amp_bf16?"]),
        ("model: {init_fn: kaiming_normal}", ["model.init_fn", "no code", "mitchell"]),
        ("\nseed: 1.5", ["line 2", "seed must be a whole number"]),
        ("seed: true", ["whole number"]),
        ("seed: 010", ["reads as 8"]),
        ("stop_at: 1:30", ["reads as 90"]),
        ("seed:", ["cannot be null"]),
        ("seed: ???", ["--seed=VALUE"]),
        ("max_grad_norm: .nan", ["must be a number or null"]),
        ("max_grad_norm: 1e999", ["must be a number"]),
        ("global_train_batch_size: 0", ["at least 1"]),
        ("model: {residual_dropout: 1.0}", ["below 1"]),
        ("optimizer:\n  betas:\n  - 0.9\n  - 95", ["line 4", "optimizer.betas[1]"]),
        ("optimizer: {betas: 0.9}", ["pair"]),
        ("device_train_microbatch_size: big", ["whole number or auto"]),
        ("max_duration: 1.5ep", ["line 1", "max_duration", "2ep"]),
        ("model: 7B", ["key: value"]),
        ("save_folder: ''", ["save_folder"]),
        ("model:\n  d_model: 30\n  n_heads: 4", ["line 2 and run.yaml, line 3", "multiple"]),
        ("model: {n_kv_heads: 5}", ["n_kv_heads (5)"]),
        ("model: {n_kv_heads: 2, multi_query_attention: true}", ["implies 1"]),
        ("model: {alibi: true, rope: true}", ["excludes model.rope"]),
        ("model: {rope: true, d_model: 36}", ["even"]),
        ("model: {mlp_hidden_size: 33}", ["even"]),
        ("model: {vocab_size: 60000}", ["embedding_size"]),
        ("data: {paths: [a], datasets: {x: [b]}}", ["exclude each other"]),
        ("data: {paths: [a, b], label_mask_paths: [m]}", ["one mask file for each"]),
        ("scheduler: {warmup_min_lr: 1.0}", ["above optimizer.learning_rate"]),
        ("checkpoint: {replicas: 2}", ["node_local"]),
        ("data: {skip: [10, 20]}", ["[[10, 20]]", "[[10], [20]]"]),
        ("data: {skip: [12:10]}", ["data.skip", "smaller number first"]),
        ("data: {skip: [0]}", ["counting from 1"]),
        ("data: {skip: [9223372036854775809]}", ["data.skip", "limit is 1,000,000,000,000."]),
        ("hang_timeout: 1e10", ["hang_timeout", "limit is 1,000,000,000."]),
        ("optimizer: {learning_rate: 1e39}", ["learning_rate", "limit is 1,000,000,000."]),
        ("model: {d_model: 1048576}", ["d_model", "limit is 131,072."]),
        ("stages: [{at: 1, set: {optimizer.eps: 1e39}}]", ["stages[0].set", "eps", "limit is"]),
        ("optimizer: {ns_coefficients: [1, -1e39, 1]}", ["ns_coefficients[1]", "limit is"]),
        ("precision: amp_fp16\nmodel: {clip_qkv: 1e5}", ["clip_qkv is above 65,504"]),
        ("stop_at: 1e19", ["stop_at", "at most 9,223,372,036,854,775,807"]),
    ],
)
def test_a_mistake_is_named_with_its_place(refusal, text, expected):
    message = refusal(text)
    assert message.startswith("run.yaml, line ")
    assert all(part in message for part in expected), message


def test_a_stored_config_is_not_held_to_the_limits():
    assert config_from_dict({"hang_timeout": 5e9}).hang_timeout == 5e9


def test_a_message_holds_no_credentials_or_escapes(refusal):
    message = refusal('seed: "https://me:hunter2@host/a?key=hunter2 \\e[2J"')
    assert "hunter2" not in message and "\x1b" not in message
    assert "\x1b" not in refusal('"\\e[2J": 1')


def test_skipped_ranges_in_every_form(load):
    config = load("data:\n  skip: [[40, 42], '20:22', 30-32, 10:12, 5, [7]]")
    assert config.data.skip_ranges == [(5, 5), (7, 7), (10, 12), (20, 22), (30, 32), (40, 42)]
    for override in ("10:12", "[10:12]", "[[10,12]]", "10-12"):
        assert load("{}", f"--data.skip={override}").data.skip == [[10, 12]]


def test_older_olmo_spellings_are_read(load):
    config = load(
        "optimizer: {name: decoupled_lionw, eps: null, no_decay_norm_and_bias: false}\n"
        "fsdp: {sharding_strategy: ShardingStrategy.SHARD_GRAD_OP}\n"
        "model: {multi_query_attention: true}"
    )
    assert config.optimizer.name == "lionw"
    assert config.optimizer.decay_embeddings and config.optimizer.decay_norm_and_bias
    assert config.fsdp.sharding_strategy == "SHARD_GRAD_OP"
    assert config.model.kv_heads == 1


def test_durations_are_read_as_steps_tokens_or_epochs():
    assert parse_duration("2e12T") == (2 * 10**12, "tokens")
    assert parse_duration("1.1e17T") == (11 * 10**16, "tokens")
    assert parse_duration("3ep") == (3, "epochs")
    assert parse_duration(7) == parse_duration("7") == (7, "steps")
    with pytest.raises(ConfigError):
        parse_duration(-1)


@pytest.mark.parametrize(
    "text",
    ["${seed}", r"\${a}", r"a\\${b} \x \\", "${", "1e5", "off", "null", "10:12", "é\n #"],
)
def test_a_saved_config_loads_back_equal(load, text):
    custom = {"name": "x", "args": {"text": text, "small": 1e-7}}
    config = config_from_dict(
        {"run_name": text, "determinism": "off", "data": {"custom_dataset": custom}}
    )
    assert config_from_dict(json.loads(json.dumps(config_to_dict(config)))) == config
    assert load(config_to_yaml(config)) == config


def test_a_saved_config_has_yaml_names_and_no_credentials(load):
    config = load("checkpoint: {async: false}\nload_path: https://me:pw@host/a?sig=1")
    assert config.checkpoint.background is False
    assert "me:pw@" in config.load_path
    saved = yaml.safe_load(config_to_yaml(config))
    assert (saved["load_path"], saved["checkpoint"]["async"]) == ("https://host/a", False)


def test_training_needs_more_than_planning(load):
    whole = "precision: fp32\ndata: {paths: [a.npy]}"
    check_trainable(load(whole))
    for override, named in [
        ("--precision=null", "--precision"),
        ("--data.paths=[]", "data.paths"),
        ("--save_folder=gs://bucket/run", "remote_save_folder"),
        ("--evaluators=[{label: piqa}]", "type: downstream"),
    ]:
        with pytest.raises(ConfigError, match=named):
            check_trainable(load(whole, override))


def test_obsolete_settings_get_one_line(load):
    assert notices(TrainConfig()) == []
    (line,) = notices(load("sharded_checkpointer: olmo_core\ndata: {persistent_workers: true}"))
    assert "sharded_checkpointer" in line and "data.persistent_workers" in line
