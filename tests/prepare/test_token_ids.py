"""Token ids from other programs are taken as they are, with their labels or masks."""

import io

import pyarrow
import pytest
from pyarrow import ipc, parquet

from olmo_resume.data.record import read_record
from olmo_resume.errors import DataError
from tests.prepare.chat_helpers import as_lines, documents_of


def in_each_format(rows):
    table = pyarrow.Table.from_pylist(rows)
    parquet.write_table(table, as_parquet := io.BytesIO())
    with ipc.new_stream(as_arrow := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 1)
    return {
        "a.jsonl": as_lines(rows),
        "a.parquet": as_parquet.getvalue(),
        "a.arrow": as_arrow.getvalue(),
    }


@pytest.mark.parametrize(
    ("row", "documents"),
    [
        ({"input_ids": [1, 256, 3]}, [([1, 256, 3], None)]),
        ({"tokens": [1, 2], "labels": 7}, [([1, 2], None)]),
        ({"input_ids": [1, 2, 3], "labels": [1, 2, 3]}, [([1, 2, 3], None)]),
        (
            {"input_ids": [1, 2, 3], "labels": [-100, 2, -100], "text": "a"},
            [([1, 2, 3], [0, 1, 0])],
        ),
        ({"token_ids": [1, 2, 3], "loss_mask": [False, False, True]}, [([1, 2, 3], [0, 0, 1])]),
        (
            {"input_ids": [0, 1, 2, 0], "attention_mask": [0, 1, 1, 0], "labels": [0, -100, 2, 0]},
            [([1, 2], [0, 1])],
        ),
        (
            {"input_ids": [1, 2, 3, 4], "seq_lengths": [2, 2], "completion_mask": [0, 1, 0, 1]},
            [([1, 2], [0, 1]), ([3, 4], [0, 1])],
        ),
        (
            {"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]},
            [([1, 2], None), ([3, 4], None)],
        ),
        (
            {"input_ids": [1, 2, 3, 4, 0], "attention_mask": [1, 1, 2, 2, 0]},
            [([1, 2], None), ([3, 4], None)],
        ),
        ({"input_ids": [1, 2], "text": "a"}, [([97, 256], None)]),
    ],
)
def test_a_row_of_ids_is_a_document_with_its_targets(run, tmp_path, row, documents):
    for name, content in in_each_format([row, dict.fromkeys(row), row]).items():
        prepared = run(name, content)
        assert (documents_of(prepared), prepared.read[0].empty) == (documents * 2, 1)
        assert not prepared.omitted
        assert read_record(tmp_path / "out").kind == ("chats" if documents[0][1] else "text")


def test_a_row_with_no_target_is_left_out_and_counted(run):
    rows = [{"input_ids": [1, 2], "labels": labels} for labels in ([1, -100], [-100, 2])]
    prepared = run("a.jsonl", as_lines(rows))
    assert documents_of(prepared) == [([1, 2], [0, 1])]
    assert "1 record(s), each because none of its tokens is a target" in next(prepared.omissions())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 258]}, "token id 258.*--tokenizer"),
        ({"input_ids": [1, -100]}, "token id -100"),
        ({"input_ids": [1, None]}, "not a list of whole numbers"),
        ({"input_ids": [1.5, 2.0]}, "not a list of whole numbers"),
        ({"input_ids": [[1, 2]]}, "not a list of messages or of token ids"),
        ({"input_ids": [1, 2], "labels": [1]}, '"labels" has 1 values'),
        ({"input_ids": [1, 2], "labels": [[-100, 2]]}, '"labels" is not a list of whole'),
        ({"input_ids": [1, 2], "labels": [None, 2]}, '"labels" is not a list of whole'),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "shifted by one"),
        ({"input_ids": [1, 2], "loss_mask": [0, 2]}, "other than 0 and 1"),
        ({"input_ids": [1, 2], "seq_lengths": [1]}, "do not add up"),
    ],
)
def test_ids_that_cannot_be_right_are_refused(run, row, message):
    for name, content in in_each_format([row]).items():
        with pytest.raises(DataError, match=f"{name}, (line|row) 1.*{message}"):
            run(name, content)
