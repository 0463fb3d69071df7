"""What other programs write into a conversation is followed, or its omission is counted."""

import math

import pytest

from olmo_resume.data.tokenizer import load_tokenizer
from tests.prepare.chat_helpers import (
    AGENT,
    TEMPLATES,
    as_lines,
    chat_tokenizer,
    documents_of,
    said,
    targets_in,
    turns,
)


@pytest.mark.parametrize(
    "beside",
    [
        {"system": [{"type": "text", "text": "Heron"}]},
        {"system_prompt": "Heron"},
        {"functions": [{"name": "Heron"}]},
    ],
)
def test_a_system_prompt_or_tools_in_another_notation_are_kept(run, tmp_path, beside):
    tokenizer = chat_tokenizer(tmp_path / "t", AGENT)
    prepared = run("a.jsonl", as_lines([{"messages": turns("Q", "A")} | beside]), tokenizer)
    ((ids, _),) = documents_of(prepared)
    assert "Heron" in load_tokenizer(tokenizer).decode(ids)


def test_nothing_is_learned_that_the_record_does_not_say(run, tmp_path):
    only_strings = TEMPLATES["plain"].replace("m.content", "m.content if m.content is string")
    tokenizer = chat_tokenizer(tmp_path / "t", only_strings)
    question, answer = turns("Q", "A")
    chats = [
        [question, said("assistant", "no", train=False), question, answer],
        [question, said("assistant", "no", loss=False), question, answer],
        [question, said("assistant", "no", weight=0.5)],
        [question, said("assistant", math.nan)],
        [question, said("tool", {"result": ["Heron"]}), answer],
    ]
    prepared = run("a.jsonl", as_lines({"messages": chat} for chat in chats), tokenizer)
    decode = load_tokenizer(tokenizer).decode
    assert [targets_in(each, decode) for each in documents_of(prepared)] == [["A<|end|>"]] * 2
    assert [*prepared.omitted] == [
        'a turn has a "weight" other than 0 or 1',
        'a message has no "content"',
        "the chat template leaves out one of its messages",
    ]
