"""Two tokenizers agree when every id that both have is the same token in each."""

import json
import shutil

import pytest
import tokenizers

from olmo_resume.commands.prepare import prepare
from olmo_resume.data.vocabulary import KnownTokenizer
from olmo_resume.errors import DataError
from tests.data.helpers import as_stored, surveyed
from tests.prepare.trained import some_text, train

BASE = train("gpt2").to_str()


def edited(change):
    def variant():
        change(content := json.loads(BASE))
        return tokenizers.Tokenizer.from_str(json.dumps(content))

    return variant


def appended(*tokens, special=True):
    def variant():
        backend = tokenizers.Tokenizer.from_str(BASE)
        (backend.add_special_tokens if special else backend.add_tokens)(list(tokens))
        return backend

    return variant


def merge_more(content):
    content["model"]["vocab"]["aaaa"], content["model"]["vocab"]["aa"] = 201, 200
    content["model"]["merges"] += [["a", "a"], ["aa", "aa"]]


def swap_two(content):
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]


def swap_and_merge(content):
    merge_more(content)
    swap_two(content)


VARIANTS = {
    "base": appended(),
    "two special": appended("<think>", "</think>"),
    "one special": appended("<think>"),
    "other special": appended("<tool>"),
    "a common word": appended("HE said", special=False),
    "more merges": edited(merge_more),
    "swapped": edited(swap_two),
    "swapped and longer": edited(swap_and_merge),
    "lower case": edited(lambda content: content.update(normalizer={"type": "Lowercase"})),
}
AGREE = [
    *(("base", each) for each in ("two special", "a common word", "more merges")),
    ("one special", "two special"),
]
DISAGREE = [
    *(("base", each) for each in ("swapped", "swapped and longer", "lower case")),
    ("other special", "two special"),
    ("other special", "more merges"),
    ("lower case", "two special"),
]


def made(folder, variant, age="new"):
    """A token file. Its record may lack the vocabulary, and then also its tokenizer."""
    (folder := folder / variant).mkdir()
    VARIANTS[variant]().save(name := str(folder / "t.json"))
    (folder / "a.txt").write_text(some_text(1, 50))
    (path,) = prepare([folder / "a.txt"], name, folder / "data").paths
    record = json.loads((file := folder / "data/.prepared/record.json").read_text())
    if age != "new":
        del record["vocabulary"]
        file.write_text(json.dumps(record))
    if age == "old and gone":
        (folder / "t.json").unlink()
        file.with_name("tokenizer.json").unlink()
    return path


@pytest.mark.parametrize("ages", [("new", "new"), ("old", "old"), ("old and gone", "new")])
@pytest.mark.parametrize("pair", [*AGREE, *DISAGREE], ids=" / ".join)
def test_files_mix_if_one_tokenizer_only_appends_to_the_other(tmp_path, pair, ages):
    shorter, longer = (made(tmp_path, *each) for each in zip(pair, ages, strict=True))
    for paths in ([shorter, longer], [longer, shorter]):
        if pair in AGREE:
            assert surveyed(paths).tokenizer["file"] == str(longer)
        else:
            with pytest.raises(DataError, match="one tokenizer for both"):
                surveyed(paths)


def test_appended_tokens_are_recognized_when_every_file_is_gone(tmp_path):
    base, two, other = (
        KnownTokenizer.recorded_in(as_stored(surveyed([made(tmp_path, variant)])))
        for variant in ("base", "two special", "other special")
    )
    shutil.rmtree(tmp_path)
    assert base.disagreement(two) is two.disagreement(base) is None
    assert "200 is '<think>' in one and '<tool>' in the other" in two.disagreement(other)
