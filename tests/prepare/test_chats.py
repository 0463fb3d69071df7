"""Conversations get the ids of `apply_chat_template`, and the assistant's turns are the targets."""

import csv
import io
import json
import random
import shutil
from dataclasses import replace
from datetime import date
from types import SimpleNamespace

import pyarrow
import pytest
import tokenizers
from pyarrow import parquet
from transformers import AutoTokenizer

from olmo_resume.commands.main import main
from olmo_resume.commands.prepare import masks, output, prepare, task
from olmo_resume.compat.huggingface.writer import write_hf
from olmo_resume.compat.tokenizer_choice import choose_tokenizer
from olmo_resume.config import load_config
from olmo_resume.data.record import read_record
from olmo_resume.data.tokenizer import Tokenizer, load_tokenizer
from olmo_resume.errors import ConfigError, DataError, UserError
from tests.compat.support import OLMO2, InMemory
from tests.data.helpers import surveyed
from tests.prepare.chat_helpers import (
    AGENT,
    SPECIAL,
    TEMPLATES,
    as_lines,
    chat_tokenizer,
    documents_of,
    said,
    targets_in,
    turns,
)

CHATS = [
    [
        said("system", "Be brief."),
        *turns("What is it?", "It is four.", "Sûr? 日本", "4 \U0001f600"),
    ],
    turns("assistant", "assistant", "Assistant:\nno [/ASK]\n", "User:\nyes", "And then?"),
]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds"}}]


@pytest.fixture
def chats(run, tmp_path):
    """Prepares conversations, and gives the result and each one's targets."""

    def chats(records, template=TEMPLATES["plain"], **options):
        tokenizer = chat_tokenizer(tmp_path / "t", template)
        records = [each if isinstance(each, dict) else {"messages": each} for each in records]
        prepared = run("a.jsonl", as_lines(records), tokenizer, **options)
        decode = load_tokenizer(tokenizer).decode
        return prepared, [targets_in(each, decode) for each in documents_of(prepared)]

    return chats


def answers(chat, end="<|end|>"):
    return [each["content"] + end for each in chat if each["role"] == "assistant"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_those_of_transformers_and_the_targets_are_the_answers(chats, tmp_path, name):
    prepared, targets = chats(CHATS, TEMPLATES[name])
    theirs = AutoTokenizer.from_pretrained(tmp_path / "t")
    expected = theirs.apply_chat_template(CHATS, return_assistant_tokens_mask=True)
    ids, masks = map(list, zip(*documents_of(prepared), strict=True))
    assert ids == expected["input_ids"] and prepared.targets == sum(map(sum, masks))
    assert (masks == expected["assistant_masks"]) == (name == "marked")
    wanted = [answers(chat) for chat in CHATS]
    if name == "last turn differs":
        wanted[0][-1] = wanted[0][-1].replace("<|end|>", SPECIAL[0])
    assert targets == wanted
    assert prepared.eos_id == theirs.convert_tokens_to_ids(SPECIAL[0 if "last" in name else 2])


def test_thinking_and_tool_calls_are_targets_and_a_tools_result_is_not(chats, tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    chat = [
        *turns("Add.", "<think>Hm.</think>Which?", "Two."),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        said("tool", "4"),
        said("assistant", "Four.", reasoning="Easy."),
    ]
    as_openai = json.loads(json.dumps(chat).replace('{"a": 2}', json.dumps('{"a":2}')))
    as_sharegpt = [
        {"from": who, "value": value}
        for who, value in zip(
            ("human", "gpt", "human", "function_call", "observation", "gpt"),
            (
                "Add.",
                "Which?",
                "Two.",
                json.dumps(call["function"]),
                "4",
                "<think>Easy.</think>Four.",
            ),
            strict=True,
        )
    ]
    records = [{"messages": chat, "tools": TOOLS}, {"messages": as_openai, "tools": TOOLS}]
    records.append({"conversations": as_sharegpt, "tools": json.dumps(TOOLS)})
    prepared, targets = chats(records, AGENT)
    expected = AutoTokenizer.from_pretrained(tmp_path / "t").apply_chat_template(chat, TOOLS)
    assert [ids for ids, _ in documents_of(prepared)] == [expected["input_ids"]] * 3
    last = "<think>Easy.</think>Four.<|end|>"
    assert targets == [["Which?<|end|>", 'add{"a": 2}<|call|>', last]] * 3
    assert "2 record(s) have thinking that the chat template leaves out" in next(prepared.remarks())


@pytest.mark.parametrize("name", TEMPLATES)
def test_quoted_tokens_stay_text_and_start_no_turn(chats, tmp_path, name):
    draw, frames = random.Random(0), ["<|turn|>", "<|end|>", "<|endoftext|>"]
    bits = [*frames, "<|turn|>assistant:\n", "Assistant:\n", "[/ASK]\n", "<|", "é", "It is"]
    asked = ["".join(draw.choices([*bits, "<|spare|>"], k=6)) for _ in range(20)]
    if "<|turn|>" not in TEMPLATES[name]:  # Then it frames nothing, and the assistant may write it.
        bits = [bit for bit in bits if "<|turn|>" not in bit]
    conversations = [turns(q, "".join(draw.choices(bits, k=4)) + "<think>") for q in asked]
    prepared, targets = chats([turns("a", "<think>"), *conversations], TEMPLATES[name])
    tokenizer, end = load_tokenizer(str(tmp_path / "t")), SPECIAL[0 if "last" in name else 2]
    assert targets[1:] == [answers(chat, end) for chat in conversations]
    special = set(tokenizer.special.values())
    found = [[n for n in ids if n in special] for ids, _ in documents_of(prepared)]
    assert found == found[:1] * 21 and tokenizer.special["<think>"] in found[0]

    prepared, same = chats(conversations, TEMPLATES[name], special_tokens=True)
    expected = AutoTokenizer.from_pretrained(tmp_path / "t").apply_chat_template(conversations)
    assert [ids for ids, _ in documents_of(prepared)] == expected["input_ids"]
    assert same == targets[1:]


def test_every_notation_in_every_format_gives_the_same_tokens(run, tmp_path):
    tokenizer = chat_tokenizer(tmp_path / "t", TEMPLATES["plain"])
    chat = [said("system", "S"), *turns('Q, "é"\n', "A")]
    shared = [{"from": "human", "value": chat[1]["content"]}, {"from": "gpt", "value": "A"}]
    in_parts = [said(m["role"], [{"type": "text", "text": m["content"]}]) for m in chat]
    notations = [
        {"messages": chat, "text": "as rendered", "prompt": "Q"},
        {"messages": in_parts},
        {"conversations": shared, "system": "S"},
        {"prompt": chat[1]["content"], "completion": "A", "system": "S"},
        {"prompt": chat[:2], "completion": chat[2:]},
    ]
    expected = documents_of(run("a.jsonl", as_lines([{"messages": chat}]), tokenizer))
    for record in notations:
        rows = [record, dict.fromkeys(record), record]
        parquet.write_table(pyarrow.Table.from_pylist(rows), table := io.BytesIO())
        files = {"a.parquet": table.getvalue(), "a.json": json.dumps(rows, indent=1).encode()}
        for name, spell in (("json.csv", json.dumps), ("pandas.csv", repr)):
            cells = [each if isinstance(each, str) else spell(each) for each in record.values()]
            csv.writer(text := io.StringIO()).writerows([record, cells, [""] * len(cells), cells])
            files[name] = text.getvalue().encode()
        for name, content in (files | {"lines": as_lines(rows)}).items():
            prepared = run(name, content, tokenizer)
            assert (documents_of(prepared), prepared.read[0].empty) == (expected * 2, 1)
    spaced = 'system, prompt, completion\nS, "Q, ""é""\n", A'.encode()
    assert documents_of(run("a.csv", spaced, tokenizer)) == expected
    content = as_lines([{"chosen": chat, "text": "a"}])
    assert documents_of(run("a.jsonl", content, tokenizer, text_field="chosen")) == expected


@pytest.mark.parametrize("kind", ["bytes", "nfc", "prefix space", "stripping", "marks for spaces"])
def test_a_token_is_a_target_if_any_of_its_characters_is(kind):
    bits = ["a", "b", " ", "\n", "é", "e\u0301", "\u0958", "日", "<|end|>"]
    backend = tokenizers.ByteLevelBPETokenizer(add_prefix_space=kind == "prefix space")
    if kind == "marks for spaces":
        backend = tokenizers.SentencePieceBPETokenizer()
    draw = random.Random(0)
    backend.train_from_iterator(["".join(draw.choices(bits, k=200))], 290, 1, show_progress=False)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    backend.add_special_tokens([tokenizers.AddedToken("<|end|>", rstrip=kind == "stripping")])
    backend.post_processor = None
    if kind == "nfc":
        backend.normalizer = tokenizers.normalizers.NFC()
    texts = [["".join(draw.choices(bits, k=2)) for _ in range(5)] for _ in range(200)]
    found = masks.MaskingEncoder(Tokenizer(backend)).encode(texts)
    for stretches, (ids, mask) in zip(texts, found, strict=True):
        is_target = [n % 2 == 1 for n, stretch in enumerate(stretches) for _ in stretch]
        encoding = backend.encode("".join(stretches))
        assert ids.tolist() == encoding.ids
        assert mask.tolist() == [any(is_target[start:stop]) for start, stop in encoding.offsets]


def test_a_turn_of_weight_zero_is_no_target(chats):
    chat = turns("a", "wrong", "b", "right")
    chat[1]["weight"], chat[3]["weight"] = 0, 1
    assert chats([chat])[1] == [["right<|end|>"]]


def test_what_cannot_be_trained_on_is_left_out_and_counted(chats, caplog):
    picture = said("user", [{"type": "image_url", "image_url": "a.png"}])
    calling = said("assistant", "", tool_calls=[{"name": "add", "arguments": {}}])
    bad = {
        "no assistant turn": turns("a"),
        "unknown role": [said("narrator", "a"), *turns("a", "b")],
        "leaves out one of its messages": [said("system", "Be an assistant"), *turns("a", "b")],
        "leaves out its tool calls": [said("user", "a"), calling],
        "fails on it": turns("refuse", "b"),
        'no "content"': [{"role": "user", "text": "a"}, said("assistant", "b")],
        "not text": [picture, said("assistant", "b")],
        "surrogate": turns("\ud802", "b"),
    }
    template = TEMPLATES["plain"].replace("in messages", "in messages if m.role != 'system'")
    template += "{{ raise_exception('No!') if messages[0].content == 'refuse' }}"
    prepared, targets = chats([*bad.values(), turns("a", "b"), *bad.values()], template)
    assert targets == [["b<|end|>"]] and prepared.documents == 1
    for line, cause in enumerate(bad, 1):
        (count,) = (count for reason, count in prepared.omitted.items() if cause in reason)
        assert count.records == 2 and f"a.jsonl, line {line}" in count.first
        assert cause in caplog.text
    with pytest.raises(DataError, match=r"No record can.*unknown role.*line 1 \('narrator'"):
        chats([bad["unknown role"]])
    own_role = TEMPLATES["plain"] + "{{ '' if messages[0].role == 'narrator' }}"
    assert chats([bad["unknown role"]], own_role)[1] == [["b<|end|>"]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"content": "a"}]}, 'neither a "role"'),
        ({"messages": ["a", "b"]}, "not a list of messages"),
        ({"messages": "hello"}, "not a list of messages"),
        ({"messages": [said("user", "a"), 3]}, "not an object"),
        ({"messages": [said("user", ["a"])]}, "neither a string"),
        ({"messages": "[{'role': 'user'}\n {'role': 'assistant'}]"}, "not valid JSON"),
        ({"messages": turns("a", "b"), "tools": [1]}, "not a list of objects"),
        ({"text": "a"}, "holds text, and the records before it conversations"),
    ],
)
def test_a_malformed_conversation_is_named(chats, record, message):
    with pytest.raises(DataError, match=f"a.jsonl, line 2.*{message}"):
        chats([turns("a", "b"), record])


def test_a_template_that_is_missing_or_useless_is_refused_and_one_can_be_named(
    chats, run, tmp_path
):
    with pytest.raises(UserError, match=r"no chat template.*--chat-template"):
        chats(CHATS, None)
    for template, message in {
        "{% for m in messages %}{{ m.content }} {% endfor %}": "Cannot find.*endgeneration",
        "{{ messages.__class__.__mro__ }}": "unsafe",
        "{% for %}": "Line 1.*not valid Jinja",
    }.items():
        with pytest.raises(ConfigError, match=message):
            chats(CHATS, template)
    (file := tmp_path / "own.jinja").write_text(TEMPLATES["plain"], "utf-8-sig", newline="\r\n")
    other = chat_tokenizer(tmp_path / "other", TEMPLATES["plain"])
    expected = documents_of(chats(CHATS)[0])
    for given in (str(file), other, TEMPLATES["plain"]):
        assert documents_of(chats(CHATS, None, chat_template=given)[0]) == expected
    named = [{"name": "brief", "template": TEMPLATES["plain"]}]
    with pytest.raises(UserError, match=r"\(brief\) is the default"):
        chats(CHATS, named)
    assert documents_of(chats(CHATS, named, chat_template="brief")[0]) == expected
    with pytest.raises(UserError, match="is for conversations"):
        run("a.txt", b"a", chat_template=str(file))


def test_a_template_that_ends_a_turn_with_no_token_gives_a_warning(chats, caplog):
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
    assert chats([turns("a", "b\nuser:\nc", "d", "e")], template)[1] == [["b\nuser:\nc", "e"]]
    assert "will not stop there" in caplog.text


def test_tasks_and_small_parts_keep_every_conversation_whole(chats, tmp_path, monkeypatch):
    monkeypatch.setattr(task, "GROUP_CHARACTERS", 400)
    records = [turns(f"Q{n}", "word " * (n % 5) * (20 if n == 7 else 1)) for n in range(40)]
    whole, _ = chats(records, validation=0.3)
    for number in (2, 0, 1):
        options = {"validation": 0.3, "part_tokens": 100, "task": (number, 3)}
        shared = prepare([tmp_path / "a.jsonl"], whole.tokenizer, tmp_path / "shared", **options)
    assert documents_of(shared) == documents_of(whole) and len(shared.paths) > 6
    held_out = documents_of(whole, whole.validation_paths)
    assert documents_of(shared, shared.validation_paths) == held_out
    assert shared.omitted == whole.omitted and whole.documents + len(held_out) == 32

    (tmp_path / "b.txt").write_text("a" * (tmp_path / "a.jsonl").stat().st_size)
    mixed = [tmp_path / "a.jsonl", tmp_path / "b.txt"], whole.tokenizer, tmp_path / "mixed"
    prepare(*mixed, task=(0, 2))
    for share in ((1, 2), (0, 1)):
        with pytest.raises(DataError, match="Prepare each kind"):
            prepare(*mixed, task=share)


def test_the_command_shows_the_targets_and_an_export_has_the_template_used(tmp_path, capsys):
    tokenizer, out = chat_tokenizer(tmp_path / "t", TEMPLATES["words"], 256), tmp_path / "out"
    (tmp_path / "a.jsonl").write_bytes(as_lines([{"messages": turns("Q\x1b\u2028\x85", "A")}]))
    command = ["prepare", str(tmp_path / "a.jsonl"), "--tokenizer", tokenizer, "--output", str(out)]
    assert main([*command, "--chat-template", TEMPLATES["plain"]]) == 0
    (tmp_path / "c.yaml").write_text(printed := capsys.readouterr().out)
    assert "⟦A<|end|>⟧" in printed and "% of the tokens are targets (2)" in printed
    paths = load_config(tmp_path / "c.yaml", ["model.max_sequence_length=8"]).data.paths
    assert read_record(out).kind == "chats" and list(map(str, out.glob("*.*y"))) == list(paths)

    source = InMemory(OLMO2)
    config = source.description.config | {"tokenizer": {"identifier": tokenizer}}
    data = surveyed(paths, length=64).to_json()
    source.description = replace(source.description, data=data, config=config)
    out.rename(tmp_path / "gone")
    write_hf(source, source.config.model, choose_tokenizer(source, source.config.model), out)
    back = AutoTokenizer.from_pretrained(out)
    assert back.chat_template == TEMPLATES["plain"]
    generation = json.loads((out / "generation_config.json").read_text())
    assert generation["eos_token_id"] == back.convert_tokens_to_ids("<|end|>")


def test_chats_that_have_lost_their_record_are_refused(chats, tmp_path):
    prepared, _ = chats([turns("Q", "A")] * 9)
    (tmp_path / "copy").mkdir()
    (tmp_path / "link.npy").symlink_to(copy := shutil.copy(prepared.paths[0], tmp_path / "copy"))
    for path in (copy, str(tmp_path / "link.npy")):
        with pytest.raises(DataError, match="holds chats, but no record"):
            surveyed([path], length=64)
    shutil.copytree(tmp_path / "out", tmp_path / "copy", dirs_exist_ok=True)
    assert surveyed([copy], length=64).holds_chats
    next((tmp_path / "copy").rglob("*.mask")).unlink()
    with pytest.raises(DataError, match="is missing"):
        surveyed([copy], length=64)


def test_a_template_has_one_date_in_a_folder_whenever_its_tasks_run(tmp_path, monkeypatch):
    days = iter(range(1, 9))
    calendar = SimpleNamespace(
        today=lambda: date(2001, 2, next(days)), fromisoformat=date.fromisoformat
    )
    monkeypatch.setattr(output, "date", calendar)
    monkeypatch.setattr(task, "GROUP_CHARACTERS", 1)
    dated = "{{ strftime_now('%d %b %Y') }}" + TEMPLATES["plain"]
    (tmp_path / "a.jsonl").write_bytes(as_lines([{"messages": turns("Q", "A")}] * 4))
    arguments = [tmp_path / "a.jsonl"], chat_tokenizer(tmp_path / "t", dated), tmp_path / "out"
    prepare(*arguments, task=(1, 2))
    for options in ({"task": (0, 2)}, {"overwrite": True}):
        documents = documents_of(prepare(*arguments, **options))
        texts = [load_tokenizer(arguments[1]).decode(ids) for ids, _ in documents]
        assert [text[:11] for text in texts] == ["01 Feb 2001"] * 4
        assert read_record(tmp_path / "out").date == date(2001, 2, 1)


def test_added_tokens_frame_the_turns_and_their_tokenizer_goes_with_the_parts(run, tmp_path):
    content, template = as_lines([{"messages": turns("Q", "A")}]), TEMPLATES["plain"]
    new = ["<|turn|>", "<|endoftext|>", "<|end|>"]
    prepared = run("a.jsonl", content, chat_template=template, add_tokens=new)
    assert (prepared.vocab_size, prepared.eos_id) == (260, 259)
    assert targets_in(documents_of(prepared)[0], list) == [[ord("A"), 259]]
    again = prepare([tmp_path / "a.jsonl"], prepared.tokenizer, tmp_path / "again")
    assert documents_of(again) == documents_of(prepared)
    assert read_record(tmp_path / "again").fingerprint == read_record(tmp_path / "out").fingerprint
    with pytest.raises(UserError, match="an ordinary token of bytes"):
        run("a.jsonl", content, chat_template=template, add_tokens=["A"])


@pytest.mark.slow
def test_smollm2_gives_the_ids_of_its_own_template(run):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    records = [{"messages": chat} for chat in [*CHATS, turns("Say <|im_end|>.", "No.")]]
    *found, quoting = documents_of(run("a.jsonl", as_lines(records), name))
    theirs = AutoTokenizer.from_pretrained(name)
    assert [ids for ids, _ in found] == theirs.apply_chat_template(CHATS)["input_ids"]
    targets = [targets_in(each, theirs.decode) for each in found]
    assert targets == [answers(chat, "<|im_end|>") for chat in CHATS]
    assert quoting[0].count(theirs.eos_token_id) == 3
