"""`prepare` as a job: held-out documents, tasks, kills, and what it prints."""

import errno
import itertools
import json
import logging
import os
import random
import shutil
import signal

import numpy as np
import pytest

from olmo_resume.commands.main import main
from olmo_resume.commands.prepare import pieces, prepare, progress, task
from olmo_resume.config import load_config
from olmo_resume.data.dataset import index_data
from olmo_resume.data.record import read_record
from olmo_resume.errors import DataError, StorageError, UserError
from olmo_resume.storage.files import locking
from tests.data.helpers import surveyed
from tests.prepare.chat_helpers import TEMPLATES, as_lines, documents_of, turns
from tests.prepare.helpers import as_jsonl, as_table, byte_ids, ids_of

TEXTS = [f"Document {n}:" + " word" * (700 if n % 29 == 3 else n % 7) for n in range(90)]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Three files, with a mark in the journal after every few documents."""
    monkeypatch.setattr(task, "MARK_SECONDS", 0)
    monkeypatch.setattr(task, "GROUP_CHARACTERS", 2500)
    monkeypatch.setattr(pieces, "PIECE", 300)
    (folder := tmp_path / "corpus").mkdir()
    (folder / "a.jsonl").write_text(as_jsonl(TEXTS[:60]))
    (folder / "b.parquet").write_bytes(as_table("parquet", TEXTS[60:70]))
    (folder / "c.jsonl").write_text(as_jsonl(TEXTS[70:]))
    return folder


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def texts_in(prepared, paths):
    return "".join(map(chr, ids_of(prepared, paths))).split(chr(256))[:-1]


def test_a_document_is_held_out_by_its_text_alone(corpus, run, tmp_path):
    first = prepare([corpus], "bytes", tmp_path / "first", validation=0.3)
    held = texts_in(first, first.validation_paths)
    assert 15 < len(held) == first.validation_documents < 40
    assert texts_in(first, first.paths) == [text for text in TEXTS if text not in held]
    shuffled = random.Random(0).sample(TEXTS * 2, 180)
    again = run("other.txt", "\n".join(shuffled).encode(), split="line", validation=0.3)
    assert texts_in(again, again.validation_paths) == [text for text in shuffled if text in held]
    run("other.txt", b"a")
    assert not (tmp_path / "out/validation").exists()


@pytest.mark.parametrize("tasks", [2, 7])
def test_tasks_in_any_order_give_the_tokens_of_one_job(corpus, tmp_path, tasks):
    whole, out = prepare([corpus], "bytes", tmp_path / "whole", validation=0.3), tmp_path / "out"
    order = random.Random(0).sample(range(tasks), tasks)
    for number in [order[0], *order]:  # One is requeued after its end.
        assert not out.exists()
        prepared = prepare([corpus], "bytes", out, validation=0.3, task=(number, tasks))
        assert not prepared.waiting_for or prepared.tokens < 0.9 * whole.tokens
    assert ids_of(prepared) == ids_of(whole) and prepared.read == whole.read
    assert ids_of(prepared, prepared.validation_paths) == ids_of(whole, whole.validation_paths)
    assert prepare([corpus], "bytes", out, validation=0.3, task=(0, tasks)) == prepared


def test_each_part_records_where_its_documents_end(corpus, run, tmp_path):
    for number in range(3):
        prepared = prepare([corpus], "bytes", tmp_path / "a", part_tokens=1000, task=(number, 3))
    found = [ids for ids, _ in documents_of(prepared)]
    assert list(itertools.chain(*found)) == byte_ids(TEXTS)
    assert all(256 not in ids[:-1] for ids in found)
    assert 0 < sum(ids[-1] != 256 for ids in found) < len(prepared.paths)  # Cut by a part's end.
    assert all(each.ends_at_eos for each in read_record(tmp_path / "a").contents.values())

    prepared = run("a.txt", b"a<|endoftext|>b", special_tokens=True)
    assert documents_of(prepared) == [([97, 256, 98, 256], None)]
    assert not read_record(tmp_path / "out").contents["part-00000.npy"].ends_at_eos
    ends = tmp_path / "out/.prepared/part-00000.ends"
    for damage, message in ((bytes(8), "has changed"), (bytes(4), "holds 4 bytes")):
        ends.write_bytes(damage)
        with pytest.raises(DataError, match=message):
            documents_of(prepared)


def test_tasks_that_cannot_meet_say_so_and_lost_parts_are_made_again(corpus, tmp_path, caplog):
    out = tmp_path / "out"
    prepare([corpus], "bytes", out, task=(0, 2), validation=0.3)
    prepare([corpus], "bytes", out, task=(0, 3))
    assert prepare([corpus], "bytes", out, task=(1, 2)).waiting_for == [0]
    assert "0/2, ran with other inputs" in caplog.text and "--task I/3" in caplog.text
    prepare([corpus], "bytes", out, task=(0, 2)).paths[1].unlink()
    for number in (0, 1):
        prepared = prepare([corpus], "bytes", out, task=(number, 2), overwrite=True)
    assert ids_of(prepared) == byte_ids(TEXTS)


def test_files_that_another_command_put_in_validation_stay(corpus, tmp_path):
    held = prepare([corpus / "c.jsonl"], "bytes", tmp_path / "out/validation")
    for overwrite in (False, True):
        prepared = prepare([corpus / "a.jsonl"], "bytes", tmp_path / "out", overwrite=overwrite)
        assert ids_of(held) == byte_ids(TEXTS[70:]) and not prepared.validation_paths


def test_a_job_that_ended_before_its_report_reports_when_run_again(corpus):
    def interrupt(prepared):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare([corpus], "bytes", out := corpus / "out", report=interrupt)
    inode = (out / "part-00000.npy").stat().st_ino
    prepared = prepare([corpus], "bytes", out)
    assert ids_of(prepared) == byte_ids(TEXTS) and not prepared.left_out
    assert prepared.paths[0].stat().st_ino == inode
    with pytest.raises(UserError, match="--overwrite"):
        prepare([corpus], "bytes", out)


def killed_at(count, work):
    """Run `work` in a process that is killed at its count-th change to the disk, if it has one."""
    if (child := os.fork()) == 0:
        calls = itertools.count()

        def dying(call):
            def wrapped(*arguments, **options):
                if next(calls) == count:
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*arguments, **options)

            return wrapped

        os.fsync = lambda descriptor: None
        for name in ("fsync", "rename", "replace", "unlink", "truncate"):
            setattr(os, name, dying(getattr(os, name)))
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("over_old_files", [False, True])
def test_a_kill_at_any_moment_leaves_no_false_whole_and_costs_no_byte(
    corpus, tmp_path, caplog, over_old_files
):
    caplog.set_level(logging.INFO, "olmo_resume")
    out, options = tmp_path / "out", {"validation": 0.3, "part_tokens": 4000}
    (corpus / "b.parquet").unlink()  # Its library's threads do not survive a fork.
    prepare([corpus], "bytes", tmp_path / "whole", **options)
    prepare([corpus / "c.jsonl"], "bytes", tmp_path / "old", part_tokens=1000)
    expected = contents(tmp_path / "whole")
    wholes = [sorted((tmp_path / name).glob("*.npy")) for name in ("whole", "old")]

    def work():
        prepare([corpus], "bytes", out, overwrite=over_old_files, **options)

    for count in itertools.count(0, 3):
        shutil.rmtree(out, ignore_errors=True)
        if over_old_files:
            shutil.copytree(tmp_path / "old", out)
        if not killed_at(count, work):
            break
        left = sorted(out.glob("*.npy"))
        if left and not any(
            [p.read_bytes() for p in left] == [p.read_bytes() for p in paths] for paths in wholes
        ):
            with pytest.raises(DataError, match="has not finished"):
                surveyed(left)
        work()
        assert contents(out) == expected and not (tmp_path / ".out.prepare").exists()
    assert count > 30 and "Going on after" in caplog.text


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_costs_chats_no_mask_and_no_count(corpus, tmp_path, caplog):
    caplog.set_level(logging.INFO, "olmo_resume")
    chats = [{"messages": turns(text, "Yes." * (n % 9))} for n, text in enumerate(TEXTS)]
    (file := tmp_path / "chats.jsonl").write_bytes(as_lines(chats))
    template = tmp_path / "own.jinja"
    template.write_text(TEMPLATES["plain"])

    def work(name="out"):
        options = {"validation": 0.3, "part_tokens": 4000, "chat_template": str(template)}
        return prepare([file], "bytes", tmp_path / name, **options)

    assert sum(count.records for count in work("whole").omitted.values()) == 10
    for count in itertools.count(0, 11):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        if not killed_at(count, work):
            break
        work()
        assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert "Going on after" in caplog.text


def test_work_before_a_bad_file_is_kept_and_work_on_a_changed_one_is_not(corpus, tmp_path, caplog):
    caplog.set_level(logging.INFO, "olmo_resume")
    out = tmp_path / "out"
    for first, kept in ((TEXTS[:60], True), (TEXTS[:60][::-1], False)):
        caplog.clear()
        (corpus / "c.jsonl").write_text(as_jsonl(TEXTS[70:]) + "{")
        with pytest.raises(DataError, match="line 21"):
            prepare([corpus], "bytes", out)
        assert not out.exists()
        (corpus / "c.jsonl").write_text(as_jsonl(TEXTS[70:]))
        if not kept:
            (corpus / "a.jsonl").write_text(as_jsonl(first))
        assert ids_of(prepare([corpus], "bytes", out)) == byte_ids(first + TEXTS[60:])
        assert ("Going on after" in caplog.text) == kept
        shutil.rmtree(out)


def test_a_log_gets_lines_of_progress(corpus, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "olmo_resume")
    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 0)
    prepare([corpus], "bytes", tmp_path / "out")
    assert "% read: " in caplog.text


def test_existing_parts_survive_a_refusal_and_a_full_disk(run, tmp_path, monkeypatch):
    old = run("a.txt", b"abcdef", part_tokens=2)
    with pytest.raises(UserError, match="--overwrite"):
        prepare([tmp_path / "a.txt"], "bytes", tmp_path / "out")

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space"):
        patch.setattr("os.fsync", full)
        run("a.txt", b"x")
    assert ids_of(old) == byte_ids(["abcdef"])
    assert run("a.txt", b"x").paths == list((tmp_path / "out").glob("part*"))


def test_a_live_attempt_is_respected(run, tmp_path):
    (folder := tmp_path / ".out.prepare/task-0-of-1").mkdir(parents=True)
    with locking(folder), pytest.raises(StorageError, match="Another"):
        run("a.txt", b"y")


def test_the_command_prints_a_config_that_fits_its_files(tmp_path, capsys):
    folder = tmp_path / "my téxt"
    for name in ("b/2.txt", "a.txt", ".git/x"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    command = ["prepare", str(folder), "--tokenizer", "bytes", "--output", str(folder / "${x}")]
    assert main(command) == main([*command, "--overwrite"]) == 0
    (tmp_path / "c.yaml").write_text("# Wrote" + capsys.readouterr().out.split("# Wrote")[-1])
    config = load_config(tmp_path / "c.yaml", ["model.max_sequence_length=2"])
    assert np.fromfile(config.data.paths[0], "uint16").tolist() == byte_ids(["a.txt", "b/2.txt"])
    assert index_data(config.data, config.model).instances == 7
    assert main(command) == 2


def test_the_last_task_prints_a_config_with_the_evaluator(corpus, tmp_path, capsys):
    command = ["prepare", str(corpus), "--tokenizer=bytes", f"--output={tmp_path / 'out'}"]
    command += ["--validation", "30%"]
    assert main([*command, "--task", "1/2"]) == 0
    assert "these are too: 0/2" in capsys.readouterr().out
    assert main([*command, "--task", "2/2"]) == 0
    (tmp_path / "c.yaml").write_text(capsys.readouterr().out)
    config = load_config(tmp_path / "c.yaml", ["model.max_sequence_length=8"])
    assert main([*command, "--task", "1/2", "--json"]) == 0
    assert (
        config.evaluators[0].data.paths == json.loads(capsys.readouterr().out)["validation_paths"]
    )
    assert index_data(config.evaluators[0].data, config.model).tokenizer["identifier"] == "bytes"
    for wrong in (
        "--task=3/2",
        "--task=1",
        "--validation=5",
        "--validation=nan",
        "--part-tokens=0",
    ):
        assert main([*command, wrong]) == 2
