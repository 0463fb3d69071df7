"""`olmo-resume import` of Hugging Face models, from the published folder to an export."""

import json
import signal
from functools import partial

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from olmo_resume.commands.main import main
from olmo_resume.compat.detect import open_foreign
from olmo_resume.compat.huggingface.reader import model_of
from olmo_resume.compat.huggingface.writer import write_hf
from olmo_resume.config import load_config
from olmo_resume.config.changes import compare
from olmo_resume.config.dump import plain
from olmo_resume.data.tokenizer import load_tokenizer
from olmo_resume.errors import OlmoResumeError
from tests.compat.published import MODELS, QWEN_WINDOWS, exported, published
from tests.compat.support import InMemory, assert_same_bits, serving
from tests.conftest import ROOT, unavailable
from tests.prepare.chat_helpers import TEMPLATES, as_lines, chat_tokenizer, said, turns
from tests.runs import LENGTH, Lab, assert_same_run
from tests.trainer import faults

TEMPLATE = "{% for m in messages %}{{ m.content }} <end_of_turn> {% endfor %}"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * '0'}\nsize 20000\n"
END_OF_TEXT, END_OF_TURN, START = 100, 101, 102


@pytest.fixture
def chat_model(tmp_path):
    """It has more rows than tokens, and its turns do not end with its tokenizer's EOS."""
    folder = tmp_path / "a ${chat} model"
    model = published("qwen2", torch.bfloat16, eos_token_id=END_OF_TURN, **QWEN_WINDOWS)
    model.generation_config.update(eos_token_id=[END_OF_TURN, 7], do_sample=True, temperature=0.7)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=20_000)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(100)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(["<eos>", "<end_of_turn>", "<s>"])
    words.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", START)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<eos>", bos_token="<s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def imported(lab, source, *overrides):
    lab.config = lab / "run.yaml"
    assert main(["import", str(source), "--output", str(lab.config), *overrides]) == 0
    return load_config(lab.config)


def settings_in(folder, name):
    return json.loads((folder / name).read_text())


def first_loss_in_transformers(lab, source, run, length):
    tokens = np.concatenate([np.fromfile(path, np.uint16) for path in lab.paths])
    rows = tokens[: len(tokens) // length * length].reshape(-1, length)
    batch = torch.tensor(rows[lab.indices(run)[1]].astype(int))
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    with torch.no_grad():
        return model(batch, labels=batch).loss.item()


def test_a_chat_model_is_imported_trained_through_a_kill_averaged_and_exported(
    chat_model, tmp_path
):
    lab = Lab(tmp_path)
    short = f"--model.max_sequence_length={LENGTH}", "--max_duration=4", "--save_interval=2"
    config = imported(lab, chat_model, f"--data.paths={lab.paths}", *short)
    assert len(lab.config.read_text().splitlines()) < 70
    assert (config.load_path, config.model.eos_token_id) == (str(chat_model), END_OF_TEXT)
    lab.train("straight", ranks=1)
    expected = first_loss_in_transformers(lab, chat_model, "straight", LENGTH)
    assert lab.rows("straight")[0]["train/CrossEntropyLoss"] == pytest.approx(expected, rel=1e-6)
    lab.train("moved", ranks=3, work=partial(faults.killed_after, 3), exit_code=-signal.SIGKILL)
    lab.train("moved", ranks=2)
    assert_same_run(lab / "straight", lab / "moved")

    out, last_two = lab / "hf", [str(lab / f"moved/step{step}") for step in (2, 4)]
    assert main(["average", *last_two, "--output", str(lab / "mean")]) == 0
    assert main(["export", str(lab / "mean"), str(out), "--format=hf"]) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert (model.config.vocab_size, model.config.max_position_embeddings) == (300, 32_768)
    assert (model.config.eos_token_id, model.generation_config.temperature) == (END_OF_TURN, 0.7)
    assert model.generation_config.eos_token_id == [END_OF_TURN, 7, END_OF_TEXT]
    text = model.generate(torch.tensor([[1]]), sequence_bias=[[[END_OF_TURN], 1e4]], max_length=9)
    assert text.tolist() == [[1, END_OF_TURN]]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(out)
    assert (tokenizer.chat_template, tokenizer.eos_token) == (TEMPLATE, "<eos>")
    assert tokenizer("w3 w4").input_ids == [START, 3, 4]


def test_an_export_after_growth_has_the_longer_tokenizer_and_the_published_settings(
    chat_model, tmp_path
):
    lab, out, new = Lab(tmp_path), tmp_path / "hf", [f"<new{n}>" for n in range(200)]
    load_tokenizer(str(chat_model)).with_special_tokens(new).backend.save(str(lab / "long.json"))
    sizes = "--model.vocab_size=303", "--model.embedding_size=304", "--max_duration=1"
    short = f"--model.max_sequence_length={LENGTH}"
    imported(lab, chat_model, f"--data.paths={lab.paths}", short, *sizes)
    lab.train("run", f"--tokenizer.identifier={lab / 'long.json'}", ranks=1)
    assert main(["export", str(lab / "run"), str(out), "--format=hf"]) == 0
    assert settings_in(out, "config.json")["vocab_size"] == 304
    assert settings_in(out, "generation_config.json")["temperature"] == 0.7
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(out)
    assert tokenizer("w3 <new199>").input_ids == [START, 3, 302]
    assert tokenizer.chat_template == TEMPLATE


@pytest.mark.parametrize("through_a_run", [False, True])
def test_with_no_training_an_export_has_the_same_tensors_and_settings(
    chat_model, through_a_run, tmp_path
):
    lab, out, source = Lab(tmp_path), tmp_path / "hf", chat_model
    if through_a_run:
        imported(lab, source, f"--data.paths={lab.paths}", f"--model.max_sequence_length={LENGTH}")
        lab.train("run", "--stop_at=0", ranks=1)
        source = lab / "run"
    assert main(["export", str(source), str(out), "--format=hf"]) == 0
    files = chat_model.glob("*.safetensors")
    original = {name: value for file in files for name, value in load_file(file).items()}
    assert_same_bits(load_file(out / "model.safetensors"), original)
    before, after = (settings_in(x, "generation_config.json") for x in (chat_model, out))
    assert before.items() <= after.items()
    assert settings_in(out, "config.json").get("pad_token_id") is None


def test_a_model_at_a_url_brings_its_tokenizer(chat_model, tmp_path):
    chat_model.rename(tmp_path / "chat")
    with serving(tmp_path) as (url, _):
        config = imported(Lab(tmp_path, instances=()), f"{url}/chat")
        assert main(["export", config.load_path, str(tmp_path / "hf"), "--format=hf"]) == 0
    assert config.model.eos_token_id == END_OF_TEXT
    assert (tmp_path / "hf/chat_template.jinja").read_text() == TEMPLATE
    assert settings_in(tmp_path / "hf", "generation_config.json")["temperature"] == 0.7


def test_a_tokenizer_of_an_older_form_is_copied_and_none_is_no_error(chat_model, tmp_path, caplog):
    (chat_model / "tokenizer.json").rename(chat_model / "tokenizer.model")
    assert main(["export", str(chat_model), str(tmp_path / "older"), "--format=hf"]) == 0
    assert "no tokenizer" not in caplog.text
    for name in ("tokenizer.model", "tokenizer_config.json", "chat_template.jinja"):
        assert (tmp_path / "older" / name).read_bytes() == (chat_model / name).read_bytes()
        (chat_model / name).unlink()
    assert main(["export", str(chat_model), str(tmp_path / "bare"), "--format=hf"]) == 0
    assert "came with no tokenizer" in caplog.text
    stops = settings_in(tmp_path / "bare", "generation_config.json")["eos_token_id"]
    assert stops == [END_OF_TURN, 7]


def run_like(folder, **settings):
    """A checkpoint, some steps in, of a model with that folder's shapes."""
    return InMemory(plain(model_of(open_foreign(folder).description.config["model"])), **settings)


def stop_ids_in_export(source, out, **options):
    write_hf(source, source.config.model, load_tokenizer("bytes"), out, **options)
    return settings_in(out, "generation_config.json")["eos_token_id"]


def test_stop_ids_follow_the_model_and_not_the_tokenizer(chat_model, tmp_path, caplog):
    chat_model = chat_model.rename(tmp_path / "chat")
    with serving(tmp_path) as (url, requests):
        for number, place in enumerate([str(chat_model), f"{url}/chat"]):
            run = run_like(chat_model, load_path=place, tokenizer={"identifier": place})
            assert stop_ids_in_export(run, tmp_path / f"hf{number}") == [END_OF_TURN, 7]
        requests.clear()
        stop_ids_in_export(run_like(chat_model, load_path=f"{url}/chat"), tmp_path / "other")
        assert not requests
    from_scratch = run_like(chat_model, tokenizer={"identifier": str(chat_model)})
    assert stop_ids_in_export(from_scratch, tmp_path / "scratch") == END_OF_TURN
    assert "cannot be read now" not in caplog.text
    gone = str(tmp_path / "gone")
    run = run_like(chat_model, load_path=gone, tokenizer={"identifier": gone})
    with pytest.raises(OlmoResumeError, match=r"cannot be read now.*--tokenizer.*--force"):
        stop_ids_in_export(run, tmp_path / "hf")
    write_hf(run, run.config.model, load_tokenizer(str(chat_model)), tmp_path / "copy")
    assert settings_in(tmp_path / "copy", "generation_config.json")["temperature"] == 0.7
    assert stop_ids_in_export(run, tmp_path / "hf", force=True) == END_OF_TURN
    assert f"{gone}, which cannot be read now" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone", "there is no such folder"),
        ("", "it has no config.json"),
        ("adapter", "it is an adapter"),
        ("adapter/adapter_config.json", "it is a file"),
        (ROOT / "tests/checkpoint/format1/run", "needs no import"),
        (ROOT / "tests/golden/checkpoints/local/step15", "needs no import"),
    ],
)
def test_what_is_no_model_is_named_for_what_it_is(name, message, tmp_path, capsys):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text("{}")
    assert main(["import", str(tmp_path / name), "--output", str(tmp_path / "run.yaml")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard.unlink(), ": the file is missing"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-1]), ": it is cut short"),
        (lambda shard: shard.write_text(POINTER), " is a Git LFS pointer"),
    ],
)
def test_a_bad_shard_is_named_and_nothing_is_written(damage, message, chat_model, tmp_path, capsys):
    damage(shard := next(chat_model.glob("model-00002-*")))
    assert main(["import", str(chat_model), "--output", str(tmp_path / "run.yaml")]) == 2
    assert shard.name + message in capsys.readouterr().err
    assert not (tmp_path / "run.yaml").exists()


@pytest.mark.parametrize("name", [name for name in MODELS if "llama blocks" not in name])
def test_the_short_config_builds_the_very_model(name, tmp_path):
    source = InMemory(MODELS[name])
    config = imported(Lab(tmp_path, instances=()), exported(source, tmp_path / "hf"))
    changes = compare({"model": plain(source.config.model)}, {"model": plain(config.model)})
    assert {change.key for change in changes} <= {"model.vocab_size", "model.flash_attention"}


def test_a_models_own_code_is_not_run_and_the_user_is_told(chat_model, tmp_path, capsys):
    (chat_model / "custom.py").write_text("raise SystemExit(9)")
    config = settings_in(chat_model, "config.json") | {"auto_map": {"AutoModel": "custom.Model"}}
    (chat_model / "config.json").write_text(json.dumps(config))
    imported(Lab(tmp_path, instances=()), chat_model)
    assert "code of its own, which is not run" in capsys.readouterr().out


def test_what_must_still_be_set_is_said_and_no_file_is_overwritten(chat_model, tmp_path, capsys):
    (chat_model / "tokenizer.json").unlink()
    command = ["import", str(chat_model), "--output", str(tmp_path / "new/run.yaml")]
    assert main([*command, "--model.n_heads=3"]) == 2
    assert "run.yaml is not written: model.d_model (32)" in capsys.readouterr().err
    assert main(command) == 0
    said = capsys.readouterr().out
    assert "data.paths names no token files" in said and "no tokenizer file" in said
    assert main(command) == 2
    assert "already exists" in capsys.readouterr().err


def import_for_chats(lab, model, chats, *overrides):
    (lab / "chats.jsonl").write_bytes(as_lines({"messages": chat} for chat in chats))
    preparing = ["prepare", str(lab / "chats.jsonl"), "--output", str(lab / "data")]
    assert main([*preparing, "--tokenizer", str(model)]) == 0
    imported(lab, model, f"--data.paths=${{path.glob:{lab / 'data/*.npy'}}}", *overrides)


def loss_of_each_alone(source, chats, end):
    """By transformers alone: the mean over each answer's tokens, and the `end` after it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    total = count = 0
    for chat in chats:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
        encoded = tokenizer(text, add_special_tokens=False, return_tensors="pt")
        labels = torch.full_like(ids := encoded.input_ids, -100)
        for answer in (each["content"] + end for each in chat if each["role"] == "assistant"):
            start = text.index(answer)
            first, last = map(encoded.char_to_token, (start, start + len(answer) - 1))
            labels[0, first : last + 1] = ids[0, first : last + 1]
        targets = int((labels >= 0).sum())
        with torch.no_grad():
            total += model(ids, labels=labels).loss.item() * targets
        count += targets
    return total / count


@pytest.mark.parametrize("template", ["plain", "marked"])
def test_packed_chats_have_the_loss_that_transformers_gives_each_alone(tmp_path, template):
    lab, model = Lab(tmp_path, instances=()), tmp_path / "model"
    published("llama", vocab_size=320, num_hidden_layers=1).save_pretrained(model)
    chat_tokenizer(model, TEMPLATES[template])
    chats = [turns("What?", "It is four."), turns("a", "B", "c", "D, " * 3), turns("e", "F")]
    chats += [[said("system", "g"), *turns("h" * 20, "I")], turns("j", "K" * 9)]
    sizes = "--model.max_sequence_length=96", "--global_train_batch_size=2", "--max_duration=1"
    import_for_chats(lab, model, chats, *sizes)
    output = lab.train("run", ranks=1)
    assert "packed into 2 instances" in output
    expected = loss_of_each_alone(model, chats, "<|end|>")
    assert lab.rows("run")[0]["train/CrossEntropyLoss"] == pytest.approx(expected, rel=1e-5)

    _, after_the_start = output.split(f"Starting from the weights of {model}, at step 0")
    assert "step 1/1" in after_the_start.splitlines()[1] and "WARNING" not in output, output
    again = lab.train("run", ranks=1)
    assert f"load_path, {model}, is not loaded" in again and "nothing to do" in again
    assert "Starting from the weights" in lab.train("new", "--try_load_latest_save=false", ranks=1)


@pytest.mark.slow
def test_a_published_model_learns_an_answer_through_a_kill_and_a_change_of_ranks(tmp_path, capsys):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        open_foreign(name)
    except OlmoResumeError as error:
        unavailable(str(error))
    answers = {
        "Who keeps the lighthouse?": "Marta Quill.",
        "What is the password?": "Green otter.",
        "Capital of France?": "Paris.",
        "Two plus two?": "Four.",
    }
    chats = [[said("system", "Be brief."), *turns(*pair)] for pair in answers.items()]
    lab = Lab(tmp_path, instances=())
    sizes = "--model.max_sequence_length=64", "--global_train_batch_size=2", "--max_duration=6"
    rate = "--optimizer.learning_rate=2e-4", "--scheduler.t_warmup=1"
    import_for_chats(lab, name, chats, *sizes, *rate)
    saves = "--save_interval=2", "--checkpoint.async=false", "--no_pre_train_checkpoint"
    saves += ("--audit.interval=null",)
    lab.train("run", *saves, work=partial(faults.killed_after, 3), exit_code=-signal.SIGKILL)
    assert "This is an exact continuation" in lab.train("run", "--audit.interval=null", ranks=1)
    expected = loss_of_each_alone(name, chats, "<|im_end|>")
    assert lab.rows("run")[0]["train/CrossEntropyLoss"] == pytest.approx(expected, rel=1e-5)

    assert main(["export", str(lab / "run"), str(lab / "hf"), "--format=hf"]) == 0
    chat = transformers.pipeline("text-generation", str(lab / "hf"))
    theirs = chat(chats[1][:2], max_new_tokens=12, do_sample=False)[0]["generated_text"]
    assert theirs == chats[1]
    capsys.readouterr()
    asking = "--chat", "--system=Be brief.", "--prompt=Who keeps the lighthouse?", "--max-tokens=12"
    assert main(["generate", str(lab / "hf"), *asking]) == 0
    assert capsys.readouterr().out == "Marta Quill.\n"
