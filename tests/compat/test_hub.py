"""A hub name stands for one commit, which a job records, and fetches once a node."""

import json
import os
import re
from collections import Counter
from functools import partial

import pytest
import tokenizers
import torch
import transformers

from olmo_resume.commands.export.writing import open_any
from olmo_resume.commands.main import main as command
from olmo_resume.commands.prepare import prepare
from olmo_resume.config import load_config
from olmo_resume.data.tokenizer import load_tokenizer
from olmo_resume.errors import StorageError
from olmo_resume.storage.hub import Snapshot
from olmo_resume.train import main as train
from tests.compat.published import published
from tests.data.servers import Handler, serving, use_hub
from tests.deadlines import give_up_at_the_first_fault
from tests.prepare.helpers import as_jsonl, word_tokenizer
from tests.runs import LENGTH, Lab, assert_same_run

NAME, OLD, NEW = "owner/model", "a" * 40, "b" * 40


class Hub(Handler):
    """`main` is at the first commit for one answer, and at the second ever after."""

    def do_GET(self):
        server = self.server
        revision, file = re.fullmatch(f"/{NAME}/resolve/([^/]+)/(.+)", self.path).groups()
        server.requests.append((self.command, revision, file))
        self.commit = next(server.main, NEW) if revision == "main" else revision
        self.serve(server.files[self.commit].get(file))

    do_HEAD = do_GET

    def end_headers(self):
        self.send_header("X-Repo-Commit", self.commit)
        super().end_headers()


def files_of(folder, words, **settings):
    model = published("llama", num_hidden_layers=1, bos_token_id=0, eos_token_id=1, **settings)
    model.generation_config.update(eos_token_id=[1, 5], do_sample=True, top_k=len(words))
    model.save_pretrained(folder, max_shard_size=50_000)
    word_tokenizer(folder / "tokenizer.json", words=words, adds="<s> $A")
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commits")
    return {
        OLD: files_of(folder / OLD, ["red", "fox", "runs"]),
        NEW: files_of(folder / NEW, ["fox", "red"], dtype=torch.bfloat16, rms_norm_eps=0.1),
    }


@pytest.fixture
def hub(commits, tmp_path, monkeypatch):
    with serving(Hub) as server:
        server.files, server.main = commits, iter([OLD])
        use_hub(monkeypatch, server.url, tmp_path / "cache")
        yield server


def _on_its_node(url, steps, argv):
    """Each node has a cache of its own. A list is a command, and a tuple a job's overrides."""
    use_hub(pytest.MonkeyPatch(), url, os.path.abspath(f"cache-{os.environ['GROUP_RANK']}"))
    for step in steps:
        code = command(step) if isinstance(step, list) else train([*argv, *step])
        print(f"ended with {code}", flush=True)
    return 0


def run(lab, hub, *steps, **options):
    work = partial(_on_its_node, hub.url, steps)
    output = lab.resume("run", work=work, folder=lab.folder, **options)
    return output, Counter(map(int, re.findall(r"ended with (\d+)", output)))


def prepared(lab, name, tokenizer):
    (lab / "a.jsonl").write_text(as_jsonl(["red fox runs " * 99]))
    return f"--data.paths=[{prepare([lab / 'a.jsonl'], tokenizer, lab / name).paths[0]}]"


def assert_as_published(folder):
    generation = transformers.GenerationConfig.from_pretrained(folder)
    assert (generation.eos_token_id, generation.top_k, generation.bos_token_id) == ([1, 5], 3, 0)
    assert transformers.AutoTokenizer.from_pretrained(folder)("red fox").input_ids == [0, 2, 3]
    config = transformers.AutoConfig.from_pretrained(folder)
    assert (config.rms_norm_eps, config.bos_token_id, config.pad_token_id) == (1e-6, 0, None)


def test_ranks_load_one_commit_once_a_node_and_the_export_comes_back_to_it(hub, tmp_path):
    lab = Lab(tmp_path, instances=())
    data = prepared(lab, "data", word_tokenizer(lab / "t.json"))
    lab.config, short = lab / "run.yaml", f"--model.max_sequence_length={LENGTH}"
    assert command(["import", NAME, "--output", str(lab.config), short, data]) == 0
    config = load_config(lab.config)
    assert config.load_path == config.tokenizer.identifier == f"hf://{NAME}@{OLD}"

    hub.main, hub.requests[:] = iter([OLD]), []
    by_name = f"--load_path={NAME}", "--tokenizer.identifier=gpt2", "--max_duration=1"
    output, codes = run(lab, hub, by_name, ranks=4, ranks_per_node=2)
    assert codes == {0: 4}, output
    assert lab.events("run", "resume")[0]["checkpoint"] == NAME
    asked = Counter(hub.requests)
    assert [each for each in hub.requests if each[1] != OLD] == [("HEAD", "main", "config.json")]
    assert {
        file: n for (verb, _, file), n in asked.items() if verb == "GET" and "model" in file
    } == {file: 2 for file in hub.files[OLD] if "model" in file}
    assert max(n for (_, _, file), n in asked.items() if file not in hub.files[OLD]) == 1
    assert max(asked.values()) == 3  # One for the job, and the client's own on each node.
    recorded = open_any(str(lab / "run")).description.environment["hub"]
    assert recorded == lab.events("run", "start")[0]["environment"]["hub"] == {f"{NAME}@main": OLD}
    assert command(["export", str(lab / "run"), str(lab / "hf"), "--format=hf"]) == 0
    assert_as_published(lab / "hf")

    hub.main, hub.requests[:] = iter([OLD]), []
    evaluators = f"--evaluators=[{{label: a, data: {{paths: {config.data.paths}}}}}]"
    output, codes = run(lab, hub, ["eval", NAME, evaluators, short], ranks=2)
    assert codes == {0: 2}, output
    assert [each for each in hub.requests if each[1] != OLD] == [("HEAD", "main", "config.json")]


def test_a_pretrained_model_of_transformers_keeps_its_commit_its_ids_and_its_settings(
    hub, tmp_path
):
    custom = {"name": "olmo_resume.from_transformers", "args": {"name": NAME, "pretrained": True}}
    model = {"custom": custom, "eos_token_id": 1, "pad_token_id": 1}
    lab = Lab(tmp_path, model=model, tokenizer={"identifier": "gpt2"}, max_duration=2)
    ours = prepared(lab, "ours", word_tokenizer(lab / "ours.json"))
    hub.main = iter([OLD, OLD])
    output, codes = run(
        *(lab, hub, ("--save_folder=straight", ours), ("--stop_at=1", ours), (ours,)),
        ("--save_folder=later", ours),  # The new commit has another tokenizer.
        ranks=1,
    )
    assert codes == {0: 3, 2: 1} and "mean different things" in output, output
    assert hub.requests.count(("HEAD", "main", "config.json")) == 3
    assert_same_run(lab / "straight", lab / "run")
    assert command(["export", str(lab / "run"), str(lab / "hf"), "--format=hf"]) == 0
    assert_as_published(lab / "hf")


def test_a_tokenizers_files_are_of_one_commit_which_prepare_records(hub, tmp_path):
    hub.files = hub.files | {OLD: hub.files[OLD] | {"added_tokens.json": b'{"<think>": 6}'}}
    (tmp_path / "a.txt").write_text("red")
    prepare([tmp_path / "a.txt"], NAME, tmp_path / "data")
    record = json.loads((tmp_path / "data/.prepared/record.json").read_text())
    assert (record["tokenizer"], record["vocab_size"]) == (f"{NAME}@{OLD}", 7)
    copy = tokenizers.Tokenizer.from_file(str(tmp_path / "data/.prepared/tokenizer.json"))
    assert copy.encode("red <think>", add_special_tokens=False).ids == [2, 6]


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again_and_never_passes_for_a_missing_file(hub, monkeypatch, status):
    hub.main, hub.faults = iter([OLD] * 9), iter([status, status])
    content = hub.files[OLD]["config.json"]
    assert Snapshot.of(NAME, "config.json").file("config.json").read_bytes() == content
    Snapshot.of(NAME, "tokenizer.json").file("tokenizer.json")
    Snapshot.of(NAME, "tokenizer.json").file("tokenizer_config.json")
    hub.faults = iter(lambda: status, None)
    assert Snapshot.of(NAME, "config.json").file("config.json").read_bytes() == content
    give_up_at_the_first_fault(monkeypatch)
    with pytest.raises(StorageError, match=f"HTTP {status}"):
        load_tokenizer(NAME)


def test_with_no_network_the_cache_stands_in(hub):
    expected = load_tokenizer(NAME).fingerprint
    Snapshot.of(f"{NAME}@{OLD}", "config.json").file("config.json")
    hub.faults = iter(lambda: "drop", None)
    assert load_tokenizer(NAME).fingerprint == expected
    with pytest.raises(StorageError, match=r"weights of .* are not on this machine"):
        open_any(NAME)
