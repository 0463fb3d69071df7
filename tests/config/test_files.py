"""Files as people save them, and files that are damaged or too big."""

import random
import tracemalloc

import pytest

from olmo_resume.config import TrainConfig, config_to_yaml, load_config
from olmo_resume.config.fields import all_settings
from olmo_resume.config.reading.origins import MAX_BYTES
from olmo_resume.errors import ConfigError

CLEAN = """\
run_name: café
save_folder: runs/${run_name}
model:
  d_model: 48
  rope: true
data: &data
  paths: [a.npy, "b c.npy"]
  skip: [10:12]
evaluators:
- label: held-out
  data:
    <<: *data
    skip: []
"""


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  # note\n\n"),
        CLEAN.rstrip(),
        CLEAN.replace("model:", "model: &data").replace("true", "\ttrue"),
        CLEAN + "    <<: {paths: [later.npy]}\n",
        f"---\n{CLEAN}...\n---\n",
        CLEAN + "optimizer:\n  # learning_rate: 1\n",
    ],
    ids=range(11),
)
def test_saved_another_way_it_is_the_same_config(load, content):
    config = load(content)
    assert config == load(CLEAN)
    assert config.evaluators[0].data.paths == ["a.npy", "b c.npy"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("seed: 1\nmodel: {}\nseed: 2", ["line 3", "duplicate key seed"]),
        ("data:\n datasets:\n  1.10: [a]\n  1.10: [b]", ["line 4", "duplicate key 1.10"]),
        ("model:\n\td_model: 48", ["line 2", "tab"]),
        ("seed:\xa01\nrun_name: a", ["line 2", "plain spaces"]),
        ("seed: 1\n---\nseed: 2", ["line 3", "second YAML document"]),
        ("seed: 1\nrun_name: café".encode("latin-1"), ["line 2", "UTF-8"]),
        ("seed: 1\nrun_name: a\x07", ["line 2", "control characters"]),
        ("data:\n  paths: [a,\nseed: 1", ["not valid YAML", "from line 2"]),
        ("data: {paths: *npy}", ["alias", "quotes"]),
        ("data: &a {paths: *a}", ["alias"]),
        ("seed: !!python/object/apply:os.getpid []", ["line 1", "tag", "Remove it"]),
        ("seed: !!python/object/apply:pathlib.Path [a]", ["line 1", "tag"]),
        ("# nothing yet\n", ["is empty"]),
        ("- a\n- b", ["a list of 2"]),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_line(refusal, content, expected):
    message = refusal(content)
    assert message.startswith("run.yaml") and all(part in message for part in expected), message


def test_a_path_that_is_no_config(tmp_path):
    for path in (tmp_path / "missing.yaml", tmp_path):
        with pytest.raises(ConfigError, match=f"Cannot read the config {path}"):
            load_config(path)


def arguments(*lines):
    return "data:\n custom_dataset:\n  name: x\n  args:\n" + "".join(f"   {x}\n" for x in lines)


def multiplying(template, levels=12):
    """Each line names the one before it nine times."""
    lines = [template.format(n=n + 1, before=n) for n in range(levels)]
    return arguments("a0: &a0 laugh", *lines)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (lambda: "#" * (MAX_BYTES + 1), "over 16 MiB"),
        (lambda: "seed: " + "[" * 1_000_000, "nest"),
        (lambda: "seed:\n" + "- " * 1_000_000, "nested over 32"),
        (lambda: multiplying("a{n}: &a{n} [" + "*a{before}, " * 9 + "]"), "expands to over"),
        (lambda: multiplying("a{n}: &a{n} [*a{before}]", levels=40), "nested over 32"),
        (lambda: multiplying("a{n}: " + "${{.a{before}}}" * 9), "expands to over"),
        (lambda: multiplying("a{n}: [" + "'${{..a{before}}}', " * 9 + "]"), "expands to over"),
        (lambda: arguments(*(f"a{n}: ${{.a{n + 1}}}" for n in range(99))), "chain"),
        (lambda: "run_name: " + "${a." * 40 + "}" * 40, "nested over 16"),
        (lambda: "run_name: " + "${seed}" * 1000, "64 interpolations"),
        (lambda: "seed: " + "9" * 100_000, "whole number"),
    ],
    ids=range(11),
)
def test_input_past_a_limit_is_refused_in_little_memory(load, refusal, content, expected):
    load()  # Imports are not what is measured.
    content = content().encode()
    tracemalloc.start()
    try:
        message = refusal(content)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert expected in message and len(message) < 500
    assert peak_bytes < 8 * MAX_BYTES


PIECES = [*"[]{}:,-&*!|>'\"#%@`\\\t\n\0 ?~", "${", "${data}", "${.}", "<<: ", "!!int ", "null"]
VALUES = [*PIECES, "", "-1", "1e400", ".inf", "0.5", "x", "true", "[[1]]", "[null]", "{a: 1}"]
VALUES += ["{}", "[]", "[{}]", "???", "0x_", "²", "\udcff", "${model}", "${evaluators}", "1e-999"]


def test_damaged_files_give_only_config_errors(load):
    rng, loaded = random.Random(0), 0
    for _ in range(600):
        content = bytearray(CLEAN.encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(content))
            piece = rng.choice([b"", rng.randbytes(1), rng.choice(PIECES).encode()])
            content[at : at + rng.choice([0, 1, 9])] = piece
        try:
            loaded += isinstance(load(bytes(content)), TrainConfig)
        except ConfigError as error:
            assert "run.yaml" in str(error)
    assert 20 < loaded < 580


def test_any_override_is_refused_or_survives_saving(load):
    rng = random.Random(0)
    keys = [key.replace("[]", "[0]") for key, _ in all_settings(TrainConfig)]
    for key in keys * 2:
        try:
            config = load("evaluators: [{label: e}]", f"--{key}={rng.choice(VALUES)}")
        except ConfigError as error:
            assert str(error).isprintable()
        else:
            assert load(config_to_yaml(config)) == config
