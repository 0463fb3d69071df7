"""Wherever weights meet data or other weights, their ids must mean the same."""

import json
import shutil
from dataclasses import replace

import pytest
import tokenizers

from olmo_resume.commands.main import main as command
from olmo_resume.commands.prepare import prepare
from olmo_resume.config import EvaluatorConfig, load_config
from olmo_resume.data.vocabulary import KnownTokenizer
from olmo_resume.errors import ConfigError, DataError
from olmo_resume.train import main as train
from olmo_resume.trainer.preflight.tokenizers import TokenizerCheck
from tests.data.helpers import surveyed
from tests.prepare.helpers import as_jsonl, word_tokenizer
from tests.runs import Lab

ACCEPT = "--tokenizer.on_mismatch=continue"
WORDS = {"ours": ["red", "fox", "runs"], "other": ["runs", "fox", "red"]}
APPENDED = {"longer": ["<think>", "</think>"], "rival": ["<tool>"]}


def on(name):
    return f"--data.paths=[{name}/part-00000.npy]"


def held(name):
    return f"--evaluators=[{{label: a, data: {{paths: [{name}/part-00000.npy]}}}}]"


def staged(*names):
    stages = [
        {"at": at, "set": {"data.paths": [f"{n}/part-00000.npy"]}} for at, n in enumerate(names, 1)
    ]
    return f"--stages={json.dumps(stages)}"


ANEW = "--reset_trainer_state", "--reset_optimizer_state"
EDIT = "--data.on_change=continue"
# In order, each with its exit code. A list is a command; a tuple is a job and its folder.
STEPS = {
    "first": (0, ("run", "--stop_at=1")),
    "export": (0, ["export", "run", "hf", "--format=hf"]),
    "other data for a checkpoint": (2, ("a", "--load_path=run", *ANEW, on("other"))),
    "other data for a published model": (2, ("a", "--load_path=hf", on("other"))),
    "export of bare weights": (0, ["export", "run", "bare"]),
    "other data for bare weights": (2, ("a", "--load_path=bare", on("other"))),
    "export for OLMo": (0, ["export", "hf", "hf-unsharded", "--format=olmo"]),
    "other data for that export": (2, ("a", "--load_path=hf-unsharded", on("other"))),
    "other data at a resume": (2, ("run", EDIT, on("other"))),
    "other data at a stage": (2, ("a", staged("other"))),
    "rivals in two stages": (2, ("a", staged("longer", "ours", "rival"))),
    "other data for an evaluator": (2, ("a", held("other"))),
    "other data for eval": (2, ["eval", "run", held("other")]),
    "other data for eval of a published model": (2, ["eval", "hf", held("other")]),
    "raw files of another name": (
        2,
        ("a", "--load_path=hf", "--data.paths=[part-0.npy]", "--tokenizer.identifier=other.json"),
    ),
    "raw files": (0, ("raw", "--load_path=hf", "--data.paths=[part-0.npy]", "--stop_at=1")),
    "other data after raw files": (2, ("raw", EDIT, on("other"))),
    "a named tokenizer": (
        0,
        ("named", "--data.paths=[part-0.npy]", "--tokenizer.identifier=ours.json", "--stop_at=1"),
    ),
    "other data after a named tokenizer": (2, ("a", "--load_path=named", *ANEW, on("other"))),
    "the advice": (0, ("moved", "--load_path=run", *ANEW, on("other"), ACCEPT, "--stop_at=1")),
    "a resume needs it no more": (0, ("moved", on("other"), "--stop_at=2")),
    "eval does not inherit it": (2, ["eval", "moved/step1", held("ours")]),
    "the advice for eval": (0, ["eval", "run", held("other"), ACCEPT]),
    "appended, then the old files": (
        0,
        ("grown", "--load_path=hf", staged("longer", "ours"), held("longer"), "--stop_at=3"),
    ),
    "a rival of what was appended": (2, ["eval", "grown", held("rival")]),
}


def _each_in_turn(argv):
    for name, (_, step) in STEPS.items():
        if isinstance(step, list):
            code = command(step)
        else:
            code = train([*argv, f"--save_folder={step[0]}", *step[1:]])
        print(f"== {name} ended with {code} ==", flush=True)
    return 0


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    model = {"eos_token_id": 1, "pad_token_id": 1}
    folder = tmp_path_factory.mktemp("tokenizers")
    data = {"paths": [str(folder / "ours/part-00000.npy")]}
    lab = Lab(folder, model=model, data=data, tokenizer={"identifier": "gpt2"})
    (lab / "a.jsonl").write_text(as_jsonl(["red fox runs " * 99]))
    for name in (*WORDS, *APPENDED):
        path = word_tokenizer(lab / f"{name}.json", words=WORDS.get(name, WORDS["ours"]))
        backend = tokenizers.Tokenizer.from_file(path)
        backend.add_special_tokens(APPENDED.get(name, []))
        backend.save(path)
        prepare([lab / "a.jsonl"], path, lab / name)
    lab.output = lab.resume("unused", work=_each_in_turn, ranks=1, folder=lab.folder)
    return lab


@pytest.mark.parametrize("name", STEPS)
def test_weights_meet_only_ids_that_mean_the_same(lab, name):
    before, _, after = lab.output.partition(f"== {name} ended with ")
    said, code = before.rpartition(" ==\n")[2], STEPS[name][0]
    assert after.startswith(str(code)), said
    assert ("mean different things" in said and ACCEPT in said) == (code == 2), said
    assert not list((lab / "a").glob("step*"))


def exported(lab, source, out, *more):
    code = command(["export", str(lab / source), str(out), "--format=hf", *more])
    return code or tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))


def test_an_export_has_every_token_that_the_weights_have_met(lab, tmp_path, capsys):
    assert exported(lab, "grown", tmp_path / "a").token_to_id("</think>") == 7
    assert exported(lab, "raw", tmp_path / "b").token_to_id("red") == 2
    longer = f"--tokenizer={lab / 'longer.json'}"
    assert exported(lab, "run", tmp_path / "c", longer).token_to_id("</think>") == 7
    for source, name, words in [
        ("run", "other", "mean different things"),
        ("hf", "other", "mean different things"),
        ("grown", "rival", "'<think>' in one and '<tool>' in the other"),
        ("grown", "ours", "lacks the last 2"),
    ]:
        given, out = f"--tokenizer={lab / name}.json", tmp_path / f"{source}-{name}"
        assert exported(lab, source, out, given) == 2 and not out.exists()
        assert words in (said := capsys.readouterr().err) and "--force" in said
        assert exported(lab, source, out, given, "--force").token_to_id("</think>") is None


def test_an_average_is_of_one_tokenizer_and_one_model(lab, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(lab.folder)
    shutil.copytree(lab / "hf", stretched := tmp_path / "stretched")
    config = json.loads((stretched / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = config["rope_theta"] = 5e5
    (stretched / "config.json").write_text(json.dumps(config))
    for number, (first, second, words) in enumerate(
        [
            ("run", "moved", "mean different things"),
            ("hf", "moved", "mean different things"),
            ("named", "moved", "mean different things"),
            ("run", stretched, "model.rope_theta is"),
        ]
    ):
        arguments = ["average", first, str(second), "--output", str(tmp_path / str(number))]
        assert command(arguments) == 2
        assert words in (said := capsys.readouterr().err) and "--force" in said
        assert command([*arguments, "--force"]) == 0
    assert command(["average", "grown", "run", "--output", str(tmp_path / "mean")]) == 0
    assert exported(lab, tmp_path / "mean", tmp_path / "hf").token_to_id("</think>") == 7


def test_downstream_tasks_are_scored_with_the_weights_own_tokenizer(lab):
    def scored(name, known):
        config = load_config(lab.config, [f"--tokenizer.identifier={lab / name}.json"])
        config = replace(config, evaluators=[EvaluatorConfig("piqa", "downstream")])
        return list(TokenizerCheck(config, known).score_tasks(config))

    known = KnownTokenizer.recorded_in(surveyed([lab / "longer/part-00000.npy"]))
    assert scored("ours", known) == scored("longer", known) == []
    with pytest.raises(DataError, match="downstream scores would mean nothing"):
        scored("other", known)
    with pytest.raises(ConfigError, match=r"6 tokens, but model\.vocab_size is 101"):
        scored("ours", None)


def test_a_model_with_only_a_vocab_json_is_compared_by_its_tokens(lab, tmp_path):
    tokens = tokenizers.Tokenizer.from_file(str(lab / "ours.json")).get_vocab()
    (tmp_path / "vocab.json").write_text(json.dumps(tokens))

    def trained_on(name):
        check = TokenizerCheck.of_new_model(load_config(lab.config), str(tmp_path))
        return list(check.train_on(surveyed([lab / name / "part-00000.npy"])))

    assert trained_on("ours") == trained_on("longer") == []
    with pytest.raises(DataError, match="mean different things"):
        trained_on("other")


def test_a_name_that_is_not_the_files_tokenizer_is_pointed_out(lab):
    def notes(name):
        check = TokenizerCheck(load_config(lab.config, [f"--tokenizer.identifier={name}"]))
        return list(check.note_on_name(surveyed([lab / "ours/part-00000.npy"])))

    assert notes("gpt2") == notes(lab / "ours/.prepared") == notes(lab / "longer.json") == []
    assert "prepared with another tokenizer" in notes("bytes")[0]


def test_a_batch_is_shown_in_the_tokenizer_that_made_it(lab, capsys, monkeypatch):
    monkeypatch.chdir(lab.folder)
    assert command(["data", "moved", "--step=1", "--text"]) == 0
    assert "red fox runs red" in capsys.readouterr().out
