"""`generate`, against `transformers` on the export and against the models themselves."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import olmo_resume
from olmo_resume.commands.generate import models
from olmo_resume.commands.generate.prompts import encode, read_prompt
from olmo_resume.commands.main import main
from olmo_resume.commands.prepare import prepare
from olmo_resume.data.tokenizer import load_tokenizer
from tests.compat.published import published
from tests.forks.jobs import HERE
from tests.forks.models import Own
from tests.prepare.chat_helpers import AGENT, chat_tokenizer, documents_of
from tests.runs import Lab

PROMPT = "é <|padding|>a"
TEMPLATE = (
    "{% for each in messages %}[{{ each.role }}]{{ each.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SAMPLED = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Wide initial weights, so that each token depends on those before it."""
    model = {"vocab_size": 258, "embedding_size": 258, "eos_token_id": 256, "pad_token_id": 257}
    model |= {"max_sequence_length": 32, "init_std": 0.3}
    model |= {"norm_after": False, "attention_layer_norm": False}
    return Lab(tmp_path_factory.mktemp("generate"), model=model, max_duration=1)


@pytest.fixture
def generate(capsys):
    def generate(checkpoint, *options, code=0):
        capsys.readouterr()
        arguments = ["generate", checkpoint, "--max-tokens=12", "--json", *options]
        assert main(list(map(str, arguments))) == code, capsys.readouterr().err
        return capsys.readouterr().err if code else json.loads(capsys.readouterr().out)

    return generate


@pytest.fixture
def without_transformers(monkeypatch):
    return lambda: monkeypatch.setattr(models, "find_spec", lambda name: None)


def as_flags(options):
    return [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]


def theirs(folder, ids, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(7)
    prompt, options = torch.tensor([ids]), options | {"do_sample": bool(options)}
    found = model.generate(prompt, attention_mask=prompt >= 0, max_new_tokens=12, **options)
    return found[0, len(ids) :].tolist()


def test_it_gives_the_ids_that_transformers_gives_the_export(lab, generate, without_transformers):
    lab.train("run", ranks=1)
    assert main(["export", str(lab / "run"), str(lab / "hf"), "--format=hf"]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(lab / "hf")
    prompt = tokenizer(PROMPT).input_ids
    greedy, sampled = theirs(lab / "hf", prompt), theirs(lab / "hf", prompt, **SAMPLED)
    assert len({*greedy}) > 2 and greedy != sampled
    for _ in ("through transformers", "on its own"):
        found = generate(lab / "run", "--prompt", PROMPT)
        assert (found["prompt_ids"], found["ids"]) == (prompt, greedy)
        assert found["text"] == tokenizer.decode(greedy)
        options = "--prompt", PROMPT, "--seed=7", *as_flags(SAMPLED)
        assert generate(lab / "run", *options)["ids"] == sampled
        assert generate(lab / "run", "--prompt", PROMPT, "--temperature=1e-45")["ids"] == greedy
        assert generate(lab / "run", "--prompt=")["prompt_ids"] == [256]
        without_transformers()


def test_a_published_model_keeps_its_stop_ids_penalty_and_chat_template(
    tmp_path, generate, without_transformers
):
    model, backend = published("llama"), load_tokenizer("bytes").backend
    model.generation_config.update(repetition_penalty=1.5, do_sample=True, temperature=0.6)
    model.save_pretrained(tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>"
    )
    tokenizer.save_pretrained(tmp_path)
    assert "no chat template" in generate(tmp_path, "--chat", "--prompt=Hi", code=2)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    chat = [{"role": r, "content": r[::-1]} for r in ("system", "user", "assistant", "user")]
    (tmp_path / "chat.json").write_text(json.dumps({"messages": chat[1:3]}), "utf-16")
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    model.generation_config.eos_token_id = [2, theirs(tmp_path, prompt)[5]]
    model.generation_config.save_pretrained(tmp_path)
    expected = theirs(tmp_path, prompt)
    for _ in ("through transformers", "on its own"):
        options = "--system=metsys", "--messages", tmp_path / "chat.json", "--prompt=resu"
        found = generate(tmp_path, *options)
        assert (found["prompt_ids"], found["ids"], found["stopped"]) == (prompt, expected, True)
        assert found["text"] == tokenizer.decode(expected[:-1])
        without_transformers()


def test_a_record_is_continued_as_prepare_renders_it(tmp_path):
    call = {"function": {"name": "add", "arguments": '{"a": 1}'}}
    turns = [{"from": "human", "value": "Sum?"}, {"role": "assistant", "tool_calls": [call]}]
    record = {"conversations": turns, "system": "Be brief.", "tools": [{"name": "add"}]}
    (path := tmp_path / "chat.json").write_text(json.dumps(record))
    tokenizer = chat_tokenizer(tmp_path / "tokenizer", AGENT)
    ((trained, _),) = documents_of(prepare([path], tokenizer, tmp_path / "data"))
    prompt = read_prompt(None, chat=False, system=None, messages=path)
    assert encode(prompt, load_tokenizer(tokenizer))[: len(trained)] == trained


def greedy(model, ids, window):
    for _ in range(12):
        output = model.eval()(torch.tensor([ids[-window:]]))
        ids = [*ids, int(getattr(output, "logits", output)[0, -1].argmax())]
    return ids[-12:]


def weights_of(run):
    assert main(["export", str(run), f"{run}-weights"]) == 0
    return load_file(f"{run}-weights/model.safetensors")


def test_a_forks_model_runs_only_with_consent(lab, generate):
    fork = f"--model.custom.name={HERE}.Own"
    lab.train("fork", fork, ranks=1)
    assert "--import-code" in generate(lab / "fork", "--prompt=abc", code=2)
    model = Own(olmo_resume.load_config(lab.config))
    model.load_state_dict(weights_of(lab / "fork"), strict=False)  # Its head is tied.
    for consent in ("--import-code", fork):
        assert generate(lab / "fork", "--prompt=abc", consent)["ids"] == greedy(
            model, [*b"abc"], 32
        )
    other = "--prompt=abc", "--model.custom.name=olmo_resume.build_transformer"
    assert "holds another model" in generate(lab / "fork", *other, code=2)


def test_learned_positions_see_the_last_tokens_that_they_can(lab, generate, caplog):
    lab.train("learned", "--model.rope=false", ranks=1)
    model = olmo_resume.build_transformer(olmo_resume.load_config(lab.config, ["model.rope=false"]))
    model.load_state_dict(weights_of(lab / "learned"), assign=True)
    prompt = "A text of nearly the whole 32."
    found = generate(lab / "learned", "--prompt", prompt)
    assert found["ids"] == greedy(model, [*prompt.encode()], 32) and "made for 32" in caplog.text
    assert "Only overrides of `model`" in generate(lab / "learned", "--prompt=a", "seed=1", code=2)


@pytest.mark.slow
def test_experts_of_transformers_give_the_ids_of_their_export(lab, generate):
    sizes = "hidden_size: 32, intermediate_size: 16, num_hidden_layers: 2, num_local_experts: 4"
    heads = "num_attention_heads: 2, num_key_value_heads: 2, initializer_range: 0.5"
    args = f"{{model_type: mixtral, {sizes}, {heads}}}"
    lab.train(
        "moe", f"--model.custom={{name: olmo_resume.from_transformers, args: {args}}}", ranks=1
    )
    assert main(["export", str(lab / "moe"), str(lab / "moe-hf"), "--format=hf"]) == 0
    assert generate(lab / "moe", "--prompt=abc")["ids"] == theirs(lab / "moe-hf", [*b"abc"])


@pytest.mark.parametrize(
    ("options", "content", "message"),
    [
        ([], "", "--prompt"),
        (["--prompt=\udcff"], "", "not valid UTF-8"),
        (["--prompt=a", "--top-p=0"], "", "above 0 and at most 1"),
        (["--prompt=a", "--temperature=nan"], "", "of 0 or more"),
        (["--messages=chat.json"], "[{", "chat.json is not JSON"),
        (
            ["--messages=chat.json"],
            '[{"content": "Hi"}]',
            'chat.json: a message has neither a "role"',
        ),
        (["--prompt=a"], "", "no checkpoint"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, generate, options, content, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chat.json").write_text(content)
    assert message in generate("nowhere", *options, code=2)


def test_a_model_that_has_diverged_gives_no_sample(tmp_path, generate, without_transformers):
    model = published("llama")
    model.model.norm.weight[0] = torch.nan
    model.save_pretrained(tmp_path)
    for _ in ("through transformers", "on its own"):
        assert "not finite" in generate(tmp_path, "--prompt=a", "--tokenizer=bytes", code=2)
        without_transformers()
